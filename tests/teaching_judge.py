"""A scripted judge that teaches one fix to pallets__flask-5014, with a compaction before it."""

from autocompact.agent.review import Verdict
from autocompact.episode import ToolCall

SUMMARY = "# Auto Context Summary\nNext, reject empty names in blueprints.py."
FIX = (
    """sed -i '/if "." in name/i\\        if not name: raise ValueError' src/flask/blueprints.py"""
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
