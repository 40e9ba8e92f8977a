"""What runs inside each vLLM worker process of a GRPO replica."""

from verl.workers.rollout.vllm_rollout.utils import vLLMColocateWorkerExtension


class WorkerExtension(vLLMColocateWorkerExtension):  # type: ignore[misc]
    """Extends a vLLM worker as verl does, but without masking any logits."""

    def monkey_patch_model(
        self, vocab_size: int, banned_token_ids: list[int] | None = None
    ) -> None:
        """Patch the model as verl does, but leave every logit in the softmax.

        verl masks the ids that the tokenizer lacks, and Qwen's output layer has some. The learner
        masks none, and both must see one distribution.
        """
        super().monkey_patch_model(self.model_config.get_vocab_size())
