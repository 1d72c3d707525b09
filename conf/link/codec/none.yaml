_target_: framework.link.codecs.Plain
