_target_: framework.link.codecs.Bfloat16
