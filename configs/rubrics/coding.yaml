version: 1
conditions:
  phase_over: >-
    Has a piece of the work just come to an end: the fault is located, an edit is complete, or a
    test run has given its result?
  summarizable: >-
    Could you go on from a few lines of notes, without the code and output that you have read?
  progress: Have you learned or changed something that matters since the task or the last summary?
  stuck: Are you in the middle of a failure that you do not understand, or trying the same again?
compress_when:
  - {phase_over: true, summarizable: true, progress: true, stuck: false}
