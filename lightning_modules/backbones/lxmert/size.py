"""The size of a two-stream encoder."""

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from compvqa.sources.settings import Settings


class LxmertSize(Settings):
    """Fields of transformers' `LxmertConfig`; the defaults are LXMERT-base."""

    hidden_size: PositiveInt = 768  # the width of the states; a multiple of `num_attention_heads`
    num_attention_heads: PositiveInt = 12  # attention heads per layer
    intermediate_size: PositiveInt = 3072  # the inner width of each feed-forward block
    l_layers: int = Field(9, ge=0)  # layers over the question alone
    r_layers: int = Field(5, ge=0)  # layers over the regions alone
    x_layers: PositiveInt = 5  # cross-modal layers
    initializer_range: PositiveFloat = 0.02  # the standard deviation of the random initial weights

    @model_validator(mode="after")
    def _heads_divide_width(self) -> "LxmertSize":
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("hidden_size must be a multiple of num_attention_heads")
        return self
