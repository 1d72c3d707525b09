"""Chooses the chat template: the model's own, a built-in one, a Jinja file or another model's."""

from pathlib import Path

from framework.errors import UserError
from framework.model.hf.tokenizer import Tokenizer, chat_template_in

OWN_TEMPLATE = "the model's own"

# Both built-in templates write tools and their calls as JSON between tags. They differ only in how a turn
# opens and closes.
_TURNS = r"""
{%- set system = messages[0]['content'] if messages[0]['role'] == 'system' else '' %}
{%- if system or tools %}
    {{- open('system') + system }}
    {%- if tools %}
        {{- ('\n\n' if system else '') + '<tools>\n' }}
        {%- for tool in tools %}{{ tool | tojson + '\n' }}{% endfor %}
        {{- '</tools>' }}
    {%- endif %}
    {{- close + '\n' }}
{%- endif %}
{%- for message in messages if not (system and message is sameas messages[0]) %}
    {{- open(message['role']) + message['content'] }}
    {%- for call in message['tool_calls'] or [] %}
        {{- '\n' if message['content'] or not loop.first else '' }}
        {{- '<tool_call>\n' + call['function'] | tojson + '\n</tool_call>' }}
    {%- endfor %}
    {{- close + '\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ open('assistant') }}{% endif %}"""

BUILT_IN = {
    "plain": r"""{%- macro open(role) %}{{ role | capitalize + ':\n' }}{% endmacro %}
{%- set close = eos_token %}"""
    + _TURNS,
    "chatml": r"""{%- macro open(role) %}{{ '<|im_start|>' + role + '\n' }}{% endmacro %}
{%- set close = '<|im_end|>' %}"""
    + _TURNS,
}


def adds_bos(tokenizer: Tokenizer) -> bool:
    return tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]


def knows_chatml(tokenizer: Tokenizer) -> bool:
    return {"<|im_start|>", "<|im_end|>"} <= tokenizer.get_added_vocab().keys()


def choose_template(tokenizer: Tokenizer, choice: str | None) -> str:
    """Sets the tokenizer's chat template from `data.template`, so that an export keeps it, and returns its name."""
    named = tokenizer.chat_template if isinstance(tokenizer.chat_template, dict) else {}
    if choice in named:
        tokenizer.chat_template = named[choice]
        return str(choice)
    if choice is None and named and "default" not in named:
        raise UserError(f"The model has no default chat template. Set data.template to one of: {', '.join(named)}.")
    if choice is None and tokenizer.chat_template:
        return OWN_TEMPLATE
    name = choice or "plain"
    if name == "chatml" and not knows_chatml(tokenizer):
        raise UserError(
            "data.template=chatml needs <|im_start|> and <|im_end|>, which this tokenizer lacks. Try plain."
        )
    if name == "plain" and tokenizer.eos_token is None:
        raise UserError(
            "The plain template ends a turn with the EOS token, and this tokenizer has none. Set data.template."
        )
    if name in BUILT_IN:
        tokenizer.chat_template = ("{{- bos_token }}\n" if adds_bos(tokenizer) else "") + BUILT_IN[name]
        return name
    path = Path(name).expanduser()
    try:
        tokenizer.chat_template = chat_template_in(path) if path.is_dir() else path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        others = ", ".join([*BUILT_IN, *named])
        raise UserError(f"data.template={name} is not {others} or a readable Jinja file: {error}") from None
    if not tokenizer.chat_template:
        raise UserError(f"data.template={name} holds no chat template.")
    return name
