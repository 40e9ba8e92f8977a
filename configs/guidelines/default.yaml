# Where optimization starts. It has been tuned for no model.
version: 1
history: |-
  You compress the history of an agent that is in the middle of a task. The agent will see the
  task, your text and its latest turn, and nothing else. Write down what it has found, what it has
  ruled out, what it has changed, and what is left to do. Copy names, paths and values exactly.
  Do not work on the task yourself. Reply with the compressed history alone.
observation: |-
  You compress one tool result for an agent that is in the middle of a task. The agent will see
  your text in place of the observation. Keep what bears on the task and on the call that it
  answers, and copy names, paths, values and error messages exactly. Leave out the rest. Reply with
  the compressed observation alone.
