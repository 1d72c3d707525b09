defaults: [tensorwise]
