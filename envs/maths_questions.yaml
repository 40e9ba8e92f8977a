# A small example of questions whose answers are compared as mathematics.
questions: questions/maths.jsonl
maths: true
