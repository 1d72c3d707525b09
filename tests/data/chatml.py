"""Writes out by hand what the tiny model's template should make of a conversation."""


def turn(role, content):
    return f"<|im_start|>{role}\n{content}<|im_end|>\n"


def learned(content):
    return f"<|im_start|>assistant\n⟦{content}<|im_end|>⟧\n"


def pair(prompt, response):
    return turn("user", prompt) + learned(response)
