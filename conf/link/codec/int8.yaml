_target_: framework.link.codecs.Rotated
bits: 8
group_size: 64  # values that share a scale
