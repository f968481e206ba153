"""A causal Transformer that knows how much time has passed."""

import torch
from torch import Tensor, nn
from torch.nn import functional

# Each step attends to its own block of this many steps and to the block before, so that cost
# grows in proportion to the length of a sequence.
BLOCK = 32


class TimeAwareAttention(nn.Module):
    """Causal attention in which each head discounts the past at its own learned rate."""

    def __init__(self, width: int, n_heads: int) -> None:
        super().__init__()
        self.n_heads = n_heads
        self.project = nn.Linear(width, 3 * width)
        self.merge = nn.Linear(width, width)
        self.log_rate = nn.Parameter(torch.linspace(-3.0, 0.0, n_heads))

    def forward(self, states: Tensor, times: Tensor) -> Tensor:
        """Mix states (batch, T, width) that stand at times (batch, T)."""
        n, steps, _ = states.shape
        query, key, value = (
            self.project(states).view(n, steps, 3, self.n_heads, -1).permute(2, 0, 3, 1, 4)
        )
        position, rate = (
            torch.arange(steps, device=states.device),
            self.log_rate.exp()[:, None, None],
        )
        mixed = []
        for begin in range(0, steps, BLOCK):
            now, past = slice(begin, begin + BLOCK), slice(max(begin - BLOCK, 0), begin + BLOCK)
            elapsed = (times[:, None, now, None] - times[:, None, None, past]).clamp(min=0)
            bias = (-rate * elapsed).masked_fill(position[past] > position[now, None], -torch.inf)
            mixed.append(
                functional.scaled_dot_product_attention(
                    query[:, :, now], key[:, :, past], value[:, :, past], bias
                )
            )
        return self.merge(torch.cat(mixed, dim=2).transpose(1, 2).flatten(2))


class CausalTransformer(nn.Module):
    """Pre-norm Transformer layers whose state at a step depends on no later step."""

    def __init__(self, n_inputs: int, width: int, n_heads: int, n_layers: int) -> None:
        super().__init__()
        self.embed = nn.Linear(n_inputs, width)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(n_layers))
        self.attentions = nn.ModuleList(TimeAwareAttention(width, n_heads) for _ in range(n_layers))
        self.feed_forwards = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(width),
                nn.Linear(width, 2 * width),
                nn.SiLU(),
                nn.Linear(2 * width, width),
            )
            for _ in range(n_layers)
        )

    def forward(self, inputs: Tensor, times: Tensor) -> Tensor:
        """Map inputs (batch, T, n_inputs) at times (batch, T) to states (batch, T, width)."""
        states = self.embed(inputs)
        layers = zip(self.norms, self.attentions, self.feed_forwards, strict=True)
        for norm, attention, feed_forward in layers:
            states = states + attention(norm(states), times)
            states = states + feed_forward(states)
        return states
