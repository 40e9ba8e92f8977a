system: >-
  You are a software engineer. Resolve the issue that follows by changing the repository in
  /testbed. Find the cause, fix it in the source, check the fix, and then call submit().
  Every reply must call at least one tool.
compaction_advice: |-


  You manage your own context. Call compact() when a phase of the work is over and its details
  no longer matter, for instance once you know where the fault is. Do not call it while you
  still need what you have just read.
task: |-
  <issue>
  {statement}
  </issue>
compacting: Compaction begins.
summary_request: |-
  Your history is about to be replaced by a summary. Write it now, as plain text without a tool
  call, under the heading "# Auto Context Summary". The task stays visible. Record what you
  found, what you ruled out, which files you changed, what is left to verify, and your next action.
summary_rejected: Your context was not compacted, because the summary was empty or called a tool.
carried_summary: |-
  {summary}

  Your earlier history was replaced by this summary. Go on from its next action.
