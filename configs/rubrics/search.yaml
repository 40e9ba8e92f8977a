# The four gates of SelfCompact (arXiv 2606.23525), in our words.
version: 1
conditions:
  closed_unit: Did your latest turn finish a search or a piece of reasoning, with nothing half done?
  summarizable: Do three to five facts, each with its source, hold all that you need of your history?
  progress: Have you found a new fact, or narrowed a question, since the task or the last summary?
  stuck: Are your searches going round in circles, or bringing nothing new?
compress_when:
  - {closed_unit: true, summarizable: true, progress: true, stuck: false}
