"""A scripted judge that teaches one fix to getmoto__moto-6920, with a compaction before it."""

from autocompact.agent.review import Verdict
from autocompact.episode import ToolCall

SUMMARY = "# Auto Context Summary\nNext, give LayerVersion a default size and hash."
FIX = (
    """sed -i '/^class LayerVersion(/a\\    code_size, code_sha_256 = 0, ""' """
    "moto/awslambda/models.py"
)


class TeachingJudge:
    async def review(self, point, context, proposal):
        if point == "summary":
            return Verdict("It must name the next action.", SUMMARY)
        if point == "trigger":
            return Verdict("The fault is clear.", calls=(ToolCall("compact"),))
        if context[-1].role == "tool":
            return Verdict("The fix is in.", calls=(ToolCall("submit"),))
        return Verdict("This is the fix.", calls=(ToolCall("bash", {"command": FIX}),))
