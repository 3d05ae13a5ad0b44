import textwrap

import pytest

from hpsearch.errors import UsageError
from hpsearch.study.file import load

HEAD = "objective: train.py:objective\nn_trials: 5\n"


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Loads study.yaml from text. With the default head, the text starts on line 3."""
    monkeypatch.chdir(tmp_path)

    def read(text="", *overrides, head=HEAD):
        content = text if isinstance(text, bytes) else (head + textwrap.dedent(text).lstrip("\n")).encode()
        (tmp_path / "study.yaml").write_bytes(content)
        return load("study.yaml", overrides)

    return read


@pytest.fixture
def refusal(read):
    def refusal(*arguments, **options):
        with pytest.raises(UsageError) as error:
            read(*arguments, **options)
        return str(error.value)

    return refusal
