"""Text into tokens and back, as files that were built for a task do it, and the models that they cannot stand for."""

import json
import random

import pytest
import tokenizers
import transformers as hf
from agreement import cpu_only, needs_fusee, whole_build
from test_models import MINILM
from test_server import SMOLLM2

import fusee
from fusee._text.chat_template import ChatTemplate
from fusee._text.encoder import Encoder
from fusee._text.generator import TextGenerator
from fusee._text.reply import ReplyText
from fusee._text.task_file import Refusal, TaskFile

pytestmark = [needs_fusee, cpu_only, whole_build, pytest.mark.usefixtures("no_grad")]
SIZES = dict(
    hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2, max_position_embeddings=32
)


def with_byte_fallback():
    """As Llama 2 has it."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b"]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({x: i for i, x in enumerate(pieces)}, [], byte_fallback=True)
    )
    tokenizer.pre_tokenizer, steps = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders
    tokenizer.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)]
    )
    return tokenizer


def pieces_of(tokenizer, prompt, tokens):
    reply = ReplyText(tokenizer, [], [], prompt)
    return [reply.add([token], False) for token in tokens] + [reply.add([], True)]


@pytest.mark.parametrize(
    "make", [with_byte_fallback, lambda: hf.AutoTokenizer.from_pretrained(SMOLLM2).backend_tokenizer]
)
def test_a_reply_continues_any_prompt(make):
    tokenizer, draw = make(), random.Random(0)
    for _ in range(200):
        prompt, reply = ("a" + "".join(draw.choices("ab é東🦜\n\ufffd", k=draw.randint(0, 9))) for _ in range(2))
        before, added = tokenizer.encode(prompt).ids, tokenizer.encode(reply).ids
        got, want = "".join(pieces_of(tokenizer, before, added)), tokenizer.decode(before + added)[len(prompt) :]
        assert got == want, (prompt, reply)


def test_bytes_that_are_no_text_spoil_only_themselves():
    assert "".join(pieces_of(with_byte_fallback(), [], [0x09, 0x80, 257, 0xE6])) == "\t\ufffda\ufffd"


@pytest.mark.parametrize("name", [SMOLLM2, "google-t5/t5-small"])
def test_special_tokens_in_a_message_stay_text(name):
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    file = TaskFile(None, {"special_tokens": tokenizer.special_tokens_map}, tokenizer.backend_tokenizer.to_str(), None)
    template = ChatTemplate(file, "{{ messages[0].content | length }}{{ messages[0].content }}{{ eos_token }}")
    text = f"Hi{tokenizer.eos_token}{tokenizer.eos_token}"
    *tokens, last = template.tokens_of([{"content": text}])
    assert last == tokenizer.eos_token_id not in tokens and tokenizer.decode(tokens[:2]).startswith(str(len(text)))
    assert name != SMOLLM2 or tokenizer.decode(tokens) == f"{len(text)}{text}"


def test_a_file_keeps_to_its_generation_config(tmp_path):
    tokenizer = hf.AutoTokenizer.from_pretrained(SMOLLM2, chat_template=None)
    model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=len(tokenizer), eos_token_id=None, **SIZES)).eval()
    model.generation_config.update(max_length=9, num_beams=2)
    fusee.export(model, path=tmp_path / "a.fusee", task="generate", tokenizer=tokenizer, target="native")
    generator = TextGenerator(TaskFile.read(tmp_path / "a.fusee"))
    (reply,) = generator.engine.results(generator.engine.submit(generator.job([5, 6], None, {})))
    assert len(reply.tokens) == 9
    with pytest.raises(Refusal, match="Set a temperature"):
        generator.job([5], None, {"log_probabilities": True})


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    for part in (hf.BertModel(hf.BertConfig(**SIZES)), hf.AutoTokenizer.from_pretrained(MINILM, model_max_length=32)):
        part.save_pretrained(folder)
    return folder


def embedder(folder, **settings):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

    return SentenceTransformer(modules=[Transformer(str(folder), **settings), Pooling(16)], device="cpu")


def test_a_long_text_is_cut_before_it_is_tokenised(bert, tmp_path):
    fusee.export(model := embedder(bert), path=tmp_path / "a.fusee", task="embed", target="native")
    encoder = Encoder(TaskFile.read(tmp_path / "a.fusee"))
    for text in ("a," * 9000, "far" + " " * 3000 + "off " * 9000, "unbelievably " * 9000):
        assert len(encoder._shortened(text)) < 5000
        assert [row.tokens for row in encoder.rows_of([text])] == model.preprocess([text])["input_ids"].tolist()
        want = model.tokenizer("so " * 40, text, truncation=True)["input_ids"]
        assert encoder.rows_of_pairs("so " * 40, [text])[0].tokens == want
    with pytest.raises(Refusal, match="too few tokens"):
        encoder.rows_of([" " * 1_000_000])


def test_other_tokens_than_the_models_own_are_refused(bert, tmp_path):
    with pytest.raises(RuntimeError, match="other lengths for queries"):
        fusee.export(
            embedder(bert, query_length=8), path=tmp_path / "a.fusee", task="embed", target="native", quantize="int8"
        )
    assert not [*tmp_path.iterdir()]


def test_what_build_refuses(bert, tmp_path):
    from fusee._tasks.checkpoints import load_checkpoint

    for task in ("rerank", "generate"):
        with pytest.raises(FileNotFoundError, match=f"lacks weights that it needs to {task}"):
            load_checkpoint(str(bert), task, False, False)
    own = {"model_type": "own", "architectures": ["OwnForCausalLM"], "auto_map": {"AutoConfig": "own.Own"}}
    for words, config in [("Name its --task", {"architectures": ["ViTModel"]}), ("--trust-remote-code", own)]:
        (tmp_path / "config.json").write_text(json.dumps(config))
        (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
        with pytest.raises(RuntimeError, match=words):
            load_checkpoint(str(tmp_path), None, False, False)
    assert not (tmp_path / "ran").exists()
