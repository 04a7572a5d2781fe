"""These functions give the loss of each token. All tensors have one row for each token."""

import torch

# Past these ratios of probabilities, a token has been moved far enough.
LOW = 0.8
HIGH = 1.28
_MAX_RATIO = (
    3  # past this ratio a bad token's sample is too far from the current policy to learn from
)


def policy_loss(
    logprobs: torch.Tensor, sampled: torch.Tensor, greedy: torch.Tensor, advantages: torch.Tensor
) -> torch.Tensor:
    """Return the clipped policy-gradient loss, weighted against the policy that `sampled`.

    A greedy token was not drawn at its probability, so it has the clip and no weight.
    """
    ratio = (logprobs - sampled).clamp(max=20).exp()
    clipped = torch.where(advantages > 0, ratio.clamp(max=HIGH), ratio.clamp(LOW, _MAX_RATIO))
    unclipped_mask = clipped == ratio
    unweighted = 1 + (logprobs - logprobs.detach()) * unclipped_mask
    return -advantages * torch.where(greedy, unweighted, clipped)


def hint_loss(policy: torch.Tensor, teacher: torch.Tensor) -> torch.Tensor:
    """Return KL(teacher ‖ policy), from log-probabilities of the teacher's top k: [tokens, k].

    The other direction hardly moves a policy that gives the right token next to no probability.
    """
    policy = _with_rest(policy)
    teacher = _with_rest(teacher)
    return (teacher.exp() * (teacher - policy)).sum(-1)


def divergence(logprobs: torch.Tensor, sampled: torch.Tensor) -> torch.Tensor:
    """Return an estimate of KL(sampler ‖ policy) that is never negative."""
    return (logprobs - sampled).exp() - 1 - (logprobs - sampled)


def _with_rest(logprobs: torch.Tensor) -> torch.Tensor:
    """Append a column with the log-probability of all other tokens together."""
    rest = (1 - logprobs.exp().sum(-1, keepdim=True)).clamp(min=1e-6).log()
    return torch.cat([logprobs, rest], -1)
