"""Loads the policy that a recipe names. A back end's libraries are imported only if it is used."""

from collections.abc import Sequence

from msgspec.structs import replace

from autocompact.config import ContextConfig, HelperConfig, PolicyConfig, RolloutConfig
from autocompact.episode import FORMAT_VERSION, Episode, Start, ToolSchema
from autocompact.models.base import Policy, TokenCounter
from autocompact.models.estimate import Estimator
from autocompact.models.tokens import Sampler, TokenPolicy


def load_counter(settings: PolicyConfig, tools: Sequence[ToolSchema] = ()) -> TokenCounter:
    """Return the policy's token counter, without loading the model's weights."""
    if settings.backend == "chat":
        return Estimator(Episode(Start(FORMAT_VERSION, "", "", "", 0, 0, list(tools))))

    from autocompact.models.formats.encoder import ContextEncoder
    from autocompact.models.formats.load import load_format

    return ContextEncoder(load_format(settings), tools)


def takes_parallel_calls(settings: PolicyConfig) -> bool:
    """Return whether the policy's format allows several tool calls in one reply."""
    if settings.backend == "chat":
        return True

    from autocompact.models.formats.load import load_format

    return load_format(settings).parallel_calls


def load_policy(
    config: RolloutConfig, sampler: Sampler | None = None, role: str = "policy"
) -> Policy:
    """Return the policy that `config.policy` describes.

    `sampler` replaces the sampler that the settings name. `role` is the section of the recipe that
    error messages name.
    """
    settings = config.policy
    if settings.backend == "chat":
        from autocompact.models.chat import ChatPolicy

        if config.edition == 1:  # Edition 1 sends the seed to every server, not only to OpenAI.
            settings = replace(settings, request={"seed": "$seed"} | settings.request)
        return ChatPolicy(settings, role)

    from autocompact.models.formats.load import load_format

    return TokenPolicy(load_format(settings), sampler or load_sampler(config, role), settings)


def load_helper(
    config: RolloutConfig, helper: HelperConfig, role: str
) -> tuple[Policy | None, HelperConfig]:
    """Return the policy of a compressor or optimizer, and its settings.

    The policy is None if the helper has no model of its own. The settings are cut down to the
    window that the model really has, where that is known.
    """
    if not helper.model:
        return None, _within(helper, config.context.window)
    if helper.backend == "local":
        from autocompact.models.weights import read_limits

        helper = _within(helper, read_limits(helper.model)[0] or helper.window)
    context = ContextConfig(window=helper.window)
    return load_policy(replace(config, policy=helper, context=context), role=role), helper


def _within(helper: HelperConfig, most: int) -> HelperConfig:
    """Return the helper's settings, with a window of at most `most` tokens."""
    window = min(helper.window, most)
    reply_tokens = helper.reply_tokens and min(helper.reply_tokens, window // 2)
    return replace(helper, window=window, reply_tokens=reply_tokens)


def load_sampler(config: RolloutConfig, role: str = "policy") -> Sampler:
    """Return a sampler of token ids: a running vLLM server, a new one, or a local model."""
    if config.policy.backend == "vllm":
        from autocompact.models.served import ServedSampler
        from autocompact.models.vllm import VllmSampler

        return VllmSampler(config.policy, role) if config.policy.url else ServedSampler(config)

    from autocompact.models.local import LocalSampler
    from autocompact.models.weights import check_window, load_model

    check_window(config.policy.model, config.context.window)
    return LocalSampler(load_model(config.policy.model, "sampler", config.threads), config.policy)
