# As few words as will do: the practice model's whole window is 176 tokens.
system: Fix the repository.
compaction_advice: ""
task: "{statement}"
compacting: Compacting.
summary_request: Write the summary.
summary_rejected: That was no summary.
carried_summary: "{summary}"
