_target_: framework.link.codecs.Rotated
bits: 4
group_size: 32  # values that share a scale
