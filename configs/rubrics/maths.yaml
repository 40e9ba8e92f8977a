# The three conditions of SelfCompact (arXiv 2606.23525), in our words. How they combine is ours.
version: 1
conditions:
  answer: Does your latest turn reach the final answer to a question?
  stuck: Have your last two turns added nothing of substance?
  has_next: Is a step complete, and is it clear what to work out next?
compress_when:
  - {answer: true}
  - {stuck: false, has_next: true}
