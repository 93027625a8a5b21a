"""Each preset, and its model's real chat template where TOYLAB_TEMPLATES names a folder of them.

The files have the names that they have in `trl/chat_templates` of Hugging Face's trl package.
"""

import os
import re
from pathlib import Path

import pytest
import yaml
from families import tiny_tokenizer

from pretrained_bridge.settings import HfSettings
from pretrained_bridge.tokenizer import PretrainedChatTokenizer
from toylab.jobs.choices import CONF
from toylab.papers.counting.needles.haystack import Haystack
from toylab.papers.counting.needles.passage import PassageBuilder
from toylab.papers.counting.needles.settings import NeedlesSettings
from toylab.papers.counting.needles.task import NeedlesTask
from toylab.settings import parse_settings

PRESETS = {path.stem: yaml.safe_load(path.read_text()) for path in sorted((CONF / "hf").glob("*.yaml"))}
CHAT_ML = ["<|im_end|>", "<|im_start|>"]
GEMMA = ["<turn|>", "<|turn>", "<|think|>", "<|channel>", "<channel|>"]
# A template's file, and its special tokens with the end of a turn first.
TEMPLATES = {
    "qwen3-8b": ("qwen3", CHAT_ML),
    "gemma4-e4b": ("gemma4_v5", GEMMA),
    "gemma4-31b": ("gemma4_v10", GEMMA),
    "nemotron3-4b": ("nemotron_3_nano", CHAT_ML),
    "smollm2-1.7b": ("smollm2", CHAT_ML),
}


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_is_valid(preset):
    hf = parse_settings(HfSettings, PRESETS[preset])
    assert re.fullmatch(r"[\w-]+/[\w.-]+", hf.name)
    assert not (hf.thinking.temperature and not hf.chat)


def posed(preset, mode, template, special):
    tokenizer = tiny_tokenizer(template=template)
    tokenizer.add_special_tokens({"additional_special_tokens": special})
    if "<think>" not in template:  # The tiny tokenizer has these marks, and the real one would not.
        marks = tokenizer.get_added_vocab()
        tokenizer.get_added_vocab = lambda: {mark: id for mark, id in marks.items() if "think>" not in mark}
    chat = PretrainedChatTokenizer(tokenizer, parse_settings(HfSettings, PRESETS[preset]), mode)
    settings = NeedlesSettings(lengths=(200,), counts=(2,), seeds=1)
    task = NeedlesTask(settings, mode, chat, PassageBuilder(Haystack(None), chat.encode))
    (example,) = next(task.cells())
    score = task.score(example, example.output)
    assert score.correct and score.exact_trace is not False and tokenizer.decode(example.tokens[-1:]) == special[0]
    return tokenizer, task, example


@pytest.mark.skipif("TOYLAB_TEMPLATES" not in os.environ, reason="TOYLAB_TEMPLATES names no folder of chat templates")
@pytest.mark.parametrize("mode", ["nonthinking", "thinking", "bullet"])
@pytest.mark.parametrize("preset", TEMPLATES)
def test_prompts_and_gold_replies_are_what_the_real_template_writes(preset, mode):
    file, special = TEMPLATES[preset]
    template = Path(os.environ["TOYLAB_TEMPLATES"], f"{file}.jinja").read_text(encoding="utf-8")
    tokenizer, task, example = posed(preset, mode, template, special)
    prompt, output = tokenizer.decode(example.prompt().tokens), tokenizer.decode(example.output)
    asked = [{"role": "user", "content": re.search("Count every.*<integer>", prompt, re.DOTALL)[0]}]
    thinking = mode == "thinking"
    own = tokenizer.apply_chat_template(asked, add_generation_prompt=True, enable_thinking=thinking)
    assert list(example.prompt().tokens) == own["input_ids"]
    if thinking and not preset.startswith("smollm2"):
        trace = "\n".join(f"- {record.name}: {record.score}" for record in task.question_of(example).records)
        reply = {"role": "assistant", "content": "Total: 2", "reasoning_content": trace}
        whole = tokenizer.apply_chat_template([*asked, reply], tokenize=False, enable_thinking=True)
        assert prompt + output == whole.rstrip()


@pytest.mark.parametrize(
    ("preset", "special", "pattern"),
    [
        ("gemma4-e4b", GEMMA, r"<\|channel>thought\n- \w+: \d+\n- \w+: \d+\n<channel\|>Total: 2<turn\|>"),
        ("ministral3-8b", ["</s>", "[THINK]", "[/THINK]"], r"\[THINK]- \w+: \d+\n- \w+: \d+\[/THINK]Total: 2</s>"),
    ],
)
def test_a_gold_trace_is_in_the_style_of_its_family(preset, special, pattern):
    template = "{{ 'Think. ' if enable_thinking }}{% for m in messages %}{{ m.content }}END{% endfor %}"
    tokenizer, _, example = posed(preset, "thinking", template.replace("END", special[0]), special)
    assert re.fullmatch(pattern, tokenizer.decode(example.output))
