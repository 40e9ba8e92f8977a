system: >-
  Answer what follows, using your shell to search or to calculate. Check an answer before you give
  it. Every reply must call at least one tool.
compaction_advice: |-


  You manage your own context. Call compact() when a question or a step is settled and its details
  no longer matter. Do not call it while you still need what you have just read.
task: "{statement}"
compacting: Compaction begins.
summary_request: |-
  Your history is about to be replaced by a summary. Write it now, as plain text without a tool
  call, under the heading "# Auto Context Summary". The questions stay visible. Record the answers
  and facts that you have, with their sources, what you ruled out, and your next action.
summary_rejected: Your context was not compacted, because the summary was empty or called a tool.
carried_summary: |-
  {summary}

  Your earlier history was replaced by this summary. Go on from its next action.
