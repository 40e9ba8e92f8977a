"""Presents runs as an HTML page, terminal text, tables and plots. Read it in this order:

1. `results`: reads a run's folder, and computes its figures with `analysis`.
2. `comparison`: puts the arms of one or more runs side by side. `settings` says how they differ.
3. `findings`, `tables` and `plots`: turn figures into sentences, tables and plots. `timing_section`
   does the same for a timing measurement.
4. `html`: `Report` fills the template in page/ with all of those.
5. `episode_view` and `episode_store`: prepare the episodes for the page's episode browser.

`terminal` prints the same results as text, and `exports` writes them as CSV, Markdown and SVG.
"""
