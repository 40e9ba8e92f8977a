"""The policy that a recipe names. Each back end's libraries are imported only if it is used."""

from autocompact.config import Config, PolicyConfig
from autocompact.episode import Episode
from autocompact.policies.base import Policy, Ruler
from autocompact.policies.estimate import Estimator


def load_ruler(settings: PolicyConfig, episode: Episode) -> Ruler:
    """Measures as the policy would, without loading its weights."""
    if settings.backend == "chat":
        return Estimator(episode)

    from autocompact.formats.encoder import ContextEncoder
    from autocompact.formats.load import load_format

    return ContextEncoder(load_format(settings), episode.start.tools)


def load_policy(config: Config) -> Policy:
    settings = config.policy
    if settings.backend == "chat":
        from autocompact.policies.chat import ChatPolicy

        return ChatPolicy(settings)

    from autocompact.formats.load import load_format
    from autocompact.policies.tokens import TokenPolicy

    chat = load_format(settings)
    if settings.backend == "vllm":
        from autocompact.policies.vllm import VllmSampler

        return TokenPolicy(chat, VllmSampler(settings), settings)

    from autocompact.models import load_model
    from autocompact.policies.local import LocalSampler

    return TokenPolicy(chat, LocalSampler(load_model(config, "sampler"), settings), settings)
