r"""A tool: `search` ranks the lines of a corpus, for ACON's task of several questions at once.

It shows how a tool runs a program in the episode's sandbox, where a task set's `corpus` is at
/corpus (see envs/search_questions.yaml). Each search reads the whole corpus, so give a large one
an index.

    autocompact run eval_questions policy.model=MODEL \
        'agent.tools=[examples/corpus_search.py:Search]'
"""

import shlex

from autocompact import Tool, ToolContext

OUTPUT_BYTES = 1 << 16
# This program runs in the sandbox. A line scores for each word of the query that it or its file's
# name contains, and a rare word scores more (inverse document frequency).
PROGRAM = r"""
import collections, heapq, math, pathlib, re, sys

def words(text):
    return set(re.findall(r"[^\W_]+", text.casefold()))

def matches():
    for path in sorted(filter(pathlib.Path.is_file, pathlib.Path("/corpus").rglob("*"))):
        with path.open(errors="replace") as file:
            for number, line in enumerate(file, 1):
                if line.strip() and (shared := query & words(f"{path.stem} {line}")):
                    yield shared, f"{path}:{number}: {line.strip()[:1000]}"

def score(match):
    return math.fsum(math.log(1 + counts.total() / counts[word]) for word in match[0])

query = words(sys.stdin.read())
counts = collections.Counter(word for shared, _ in matches() for word in shared)
for _, line in heapq.nlargest(int(sys.argv[1]), matches(), key=score):
    print(line)
"""


class Search(Tool):
    """Returns the lines of the corpus that best match a query, with their files."""

    name = "search"
    description = "Search the documents by keywords, and get the best passages with their files."
    parameters = {
        "query": "A few keywords.",
        "count": {"type": "integer", "description": "How many passages, from 1 to 20. Default: 5."},
    }
    read_only = True

    async def run(self, context: ToolContext, query: str, count: int = 5) -> str:
        if not 1 <= count <= 20:
            return "Error: `count` must be from 1 to 20."
        # The query goes in on standard input, so no shell reads it. With -I, Python imports none
        # of the files that the model has written.
        command = shlex.join(["python", "-I", "-X", "utf8", "-c", PROGRAM, str(count)])
        result = await context.sandbox.run(command, context.timeout, OUTPUT_BYTES, query.encode())
        if result.timed_out:
            return "Error: the search took too long."
        if result.exit_code:
            return f"Error: the search failed: {result.text}"
        return result.text or "No passage has any of these words."
