import os
import subprocess

from hypothesis import given, strategies as st

from autocompact.sandbox.base import shell

WORDS = st.text(st.sampled_from("a é'\"\\$`;|&<>*?~#!(){}\n-="), max_size=8)


@given(word=WORDS, words=st.lists(WORDS, max_size=3))
def test_bash_reads_each_value_as_one_word(word, words):
    printed = subprocess.check_output(["bash", "-c", shell(t"printf '%s\\0' {word} {words}")])
    assert os.fsdecode(printed).split("\0")[:-1] == [word, *words]
