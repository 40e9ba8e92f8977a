"""The policy that a recipe names. Each back end's libraries are imported only if it is used."""

from collections.abc import Sequence

from msgspec.structs import replace

from autocompact.config import Config, ContextConfig, HelperConfig, PolicyConfig
from autocompact.episode import FORMAT_VERSION, Episode, Start, ToolSchema
from autocompact.policies.base import Policy, Ruler
from autocompact.policies.estimate import Estimator
from autocompact.policies.tokens import Sampler, TokenPolicy


def load_ruler(settings: PolicyConfig, tools: Sequence[ToolSchema] = ()) -> Ruler:
    """Measures as the policy would, without loading its weights."""
    if settings.backend == "chat":
        return Estimator(Episode(Start(FORMAT_VERSION, "", "", "", 0, 0, list(tools))))

    from autocompact.formats.encoder import ContextEncoder
    from autocompact.formats.load import load_format

    return ContextEncoder(load_format(settings), tools)


def takes_parallel_calls(settings: PolicyConfig) -> bool:
    if settings.backend == "chat":
        return True

    from autocompact.formats.load import load_format

    return load_format(settings).parallel_calls


def load_policy(config: Config, sampler: Sampler | None = None, role: str = "policy") -> Policy:
    """`sampler` stands in for the one that the settings name. Errors name the section `role`."""
    settings = config.policy
    if settings.backend == "chat":
        from autocompact.policies.chat import ChatPolicy

        if config.edition == 1:  # It sent the seed to every server.
            settings = replace(settings, request={"seed": "$seed"} | settings.request)
        return ChatPolicy(settings, role)

    from autocompact.formats.load import load_format

    return TokenPolicy(load_format(settings), sampler or load_sampler(config, role), settings)


def load_helper(
    config: Config, helper: HelperConfig, role: str
) -> tuple[Policy | None, HelperConfig]:
    """Its own model, if it has one, and its settings within the window that it really has."""
    if not helper.model:
        return None, _within(helper, config.context.window)
    if helper.backend == "local":
        from autocompact.models import read_limits

        helper = _within(helper, read_limits(helper.model)[0] or helper.window)
    context = ContextConfig(window=helper.window)
    return load_policy(replace(config, policy=helper, context=context), role=role), helper


def _within(helper: HelperConfig, most: int) -> HelperConfig:
    window = min(helper.window, most)
    reply_tokens = helper.reply_tokens and min(helper.reply_tokens, window // 2)
    return replace(helper, window=window, reply_tokens=reply_tokens)


def load_sampler(config: Config, role: str = "policy") -> Sampler:
    if config.policy.backend == "vllm":
        from autocompact.policies.served import ServedSampler
        from autocompact.policies.vllm import VllmSampler

        return VllmSampler(config.policy, role) if config.policy.url else ServedSampler(config)

    from autocompact.models import load_model
    from autocompact.policies.local import LocalSampler

    return LocalSampler(load_model(config, "sampler"), config.policy)
