_target_: framework.link.codecs.Rotated
bits: 4
group: 32  # values that share a scale
