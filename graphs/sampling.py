"""How a request's tokens are chosen, and when it ends."""

import msgspec

# Below this, dividing by the temperature loses more precision than the noise it leaves.
LEAST_TEMPERATURE = 1e-5


class Sampling(msgspec.Struct, frozen=True, kw_only=True):
    max_tokens: int
    min_tokens: int = 0
    stop_tokens: tuple[int, ...] = ()
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    logprobs: int | None = None
    seed: int = 0
    choice: int = 0
    rejection: bool = False

    @property
    def penalised(self) -> bool:
        return (self.repetition_penalty, self.frequency_penalty, self.presence_penalty) != (1, 0, 0)
