# A small example of questions with a corpus. The towns are made up, so no model knows the answers.
questions: questions/search.jsonl
corpus: questions/towns
per_task: 2
