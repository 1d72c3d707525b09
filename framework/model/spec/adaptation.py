"""How the model that a run trains differs from its base model."""

from dataclasses import dataclass, replace

from framework.config.settings import CountOrZero, Lora, NoPeft, Peft
from framework.errors import UserError
from framework.model.spec.architecture import EMBEDDING, HEAD
from framework.model.spec.parameter_index import ParameterIndex
from framework.model.spec.peft import adapts_head, with_adapters


@dataclass(frozen=True)
class Adaptation:
    """Adapters and new tokens, as they follow from the settings, the tokenizer and any stored adapter.

    A checkpoint keeps it, so that its tensors can be read without those three.
    """

    peft: Peft = NoPeft()  # noqa: RUF009
    token_ids: tuple[CountOrZero, ...] = ()
    """The tokens whose rows train even under adapters."""
    added_ids: tuple[CountOrZero, ...] = ()
    """Those of them that the tokenizer did not have. Their rows start as the mean of the others."""
    vocab_size: CountOrZero = 0
    """The size to which a stored adapter has resized the vocabulary, or 0."""
    unties: bool = False
    """Whether a stored adapter has made a tied head differ from the embedding."""

    def apply(self, base: ParameterIndex) -> ParameterIndex:
        model = base.architecture
        size = max([self.vocab_size or model.vocab_size, *(token + 1 for token in self.token_ids)])
        general = model.transformers
        if size != model.vocab_size and general and (general.has_head_bias or general.obstacle_to_splitting):
            raise UserError(
                f"This model's vocabulary cannot grow from {model.vocab_size} to {size} tokens, since more than its "
                "embedding and head may depend on it. Remove model.new_tokens."
            )
        tied = HEAD not in base and not self.unties and not (isinstance(self.peft, Lora) and adapts_head(self.peft))
        table = replace(base[EMBEDDING], shape=(size, model.hidden_size))
        index = replace(
            base,
            architecture=replace(model, vocab_size=size, share_embeddings_and_output_weights=tied),
            specs={**base, EMBEDDING: table} | ({} if tied else {HEAD: table}),
        )
        return with_adapters(index, self.peft, self.token_ids) if isinstance(self.peft, Lora) else index
