path: bundled:tickets  # a file, a folder, a pattern, a list of those, or a Hugging Face dataset id
val_path: auto  # auto: the bundled part beside a bundled path, and none beside yours
test_path: auto
val_fraction: 0.0  # of path, held out for validation
max_length: 2048  # tokens a sample
too_long: truncate  # or drop
shuffle: true
columns:  # for a layout that is not recognised; response alone means plain text
  prompt: null
  response: null
  system: null
encoding: auto  # auto reads UTF-8, UTF-16 and UTF-32; name any other, such as cp1252
template: null  # null: the model's own, or plain if it has none. Or plain, chatml, or a Jinja file.
template_args: {}  # such as +data.template_args.enable_thinking=false
unrenderable: refuse  # or drop: records with tool calls or images that the template has no place for
corrupt_steps: []  # steps whose answers are replaced by random tokens, to provoke spikes
cache_dir: null  # null: horseshoe/samples in the user's cache folder
