import json
import random

import jiwer
import pytest
import torch
import transformers

import compress
from compress.answers.transcript import Transcript
from compress.answers.word_errors import word_errors, words_of, written_words_of
from compress.core.answer import AnswerContext
from compress.core.statistics import Statistics
from compress.errors import InputError
from compress.exporting.cached_files import open_file
from compress.exporting.merged_padding import merged_padding
from compress.generation.decoding import Decoding
from compress.pipeline.experiment import Experiment
from compress.pipeline.recipes import load_recipe
from tests.generation import tiny
from tests.generation.test_runs import recipe_for


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    return tiny.save(tiny.whisper(), tmp_path_factory.mktemp("whisper"))


def task_for(model, data, **overrides):
    return Experiment(load_recipe(recipe_for(model, data), overrides.items()).recipe).task


def test_word_errors_are_those_of_jiwer():
    draw = random.Random(0)
    for _ in range(100):
        reference, found = (draw.choices("abc", k=draw.randint(least, 9)) for least in (1, 0))
        wanted = jiwer.wer(" ".join(reference), " ".join(found)) * len(reference)
        assert word_errors(reference, found) == pytest.approx(wanted)
    assert words_of("Don't, STOP—now!") == ["dont", "stop", "now"]
    assert words_of("你好。ok") == ["你", "好", "ok"]


def test_every_format_rate_and_channel_count_gives_the_same_features(whisper, tmp_path):
    clips = {"a.wav": (16_000, 1), "b.flac": (44_100, 2), "c.mp3": (48_000, 2), "d.OGG": (22_050, 1)}
    for name, (rate, channels) in clips.items():
        tiny.write_clip(tmp_path / name, 0.8, rate, channels)
    audio_reader = task_for(whisper, tmp_path).data.audio_reader
    first, *others = audio_reader.prepared([audio_reader.samples(tmp_path / name) for name in clips])["input_features"]
    loud = first > first.max() - 0.5
    assert all((each - first)[loud].abs().mean() < 0.02 for each in others)


def test_long_clips_are_counted_and_damaged_ones_named(whisper, tmp_path, caplog):
    for number, seconds in enumerate((0.5, 1, 1.5, 2)):
        tiny.write_clip(tmp_path / f"{number}.flac", seconds)
    task_for(whisper, tmp_path)
    assert "2 of 4 recordings are cut to their first 1 s" in caplog.text
    (tmp_path / "broken.wav").write_bytes(b"RIFF and then nothing")
    with pytest.raises(InputError, match=r"broken\.wav cannot be read as audio"):
        task_for(whisper, tmp_path)


def test_a_table_beside_recordings_has_their_transcripts(whisper, tmp_path):
    for number in range(6):
        tiny.write_clip(tmp_path / f"part{number % 2}" / f"{number}.wav", 0.5, seed=number)
    rows = [f"part{number % 2}/{number}.wav,{number},w{number} w7" for number in range(6)]
    (tmp_path / "metadata.csv").write_text("\n".join(["file_name,speaker,transcription", *rows]))
    task = task_for(whisper, tmp_path, **{"data.language": "German"})
    assert task.metric == "wer" and task.context.decoding.prompt == [1, 5, 6, 7]
    assert next(task.examples("test", task.evaluation_batches("test"))).records[0].endswith("w7")
    assert json.loads(task.data.text_files()["generation_config.json"])["language"] == "german"
    with pytest.raises(InputError, match="knows no language 'elvish'"):
        task_for(whisper, tmp_path, **{"data.language": "elvish"})


def test_recordings_for_another_kind_of_model_are_explained(tmp_path):
    tiny.write_clip(tmp_path / "a.wav", 0.5)
    with pytest.raises(InputError, match="model that transcribes"):
        compress.run({"model": {"name": "lenet5"}, "data": {"name": "folder", "path": str(tmp_path)}})


class Numbers:
    def decode(self, tokens, **_):
        return " ".join(map(str, tokens))


def test_one_loop_counts_with_all_its_words():
    answer = Transcript(AnswerContext(tokenizer=Numbers(), decoding=Decoding([], [1], 448)))

    def rows(generated):
        readings = [
            answer.read({"logits": torch.zeros(10, 2, 3), "generated": each}, {}) for each in (generated, usual)
        ]
        return Statistics(answer.compare(readings[0], answer.remember(readings[1], None), None))

    usual = torch.arange(2, 202).repeat(10, 1).masked_fill(torch.arange(200) >= 20, -100)
    looping, slip = usual.clone(), usual.clone()
    looping[3, 20:], slip[3, 5] = 7, 999
    assert float(answer.estimate_drop(rows(usual), rows(looping))) == pytest.approx(90)
    assert 0 < float(answer.estimate_drop(rows(usual), rows(slip))) < 0.5
    assert "1 of 10" in answer.hidden_damage(rows(usual), rows(looping))[0]


@pytest.mark.long
def test_a_ctc_model_takes_the_same_data_and_metric(tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    sizes |= {"conv_dim": [8, 8], "conv_stride": [20, 16], "conv_kernel": [20, 16], "num_conv_pos_embeddings": 4}
    model = tiny.build("Wav2Vec2ForCTC", **sizes, num_conv_pos_embedding_groups=2, vocab_size=8, initializer_range=0.5)
    del model.wav2vec2.masked_spec_embed  # Fine-tuned models are published without it.
    model.save_pretrained(folder := tmp_path / "model")
    (folder / "vocab.json").write_text(json.dumps({each: n for n, each in enumerate([*tiny.WORDS[:4], *"|ABC"])}))
    transformers.Wav2Vec2CTCTokenizer(folder / "vocab.json").save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    for number in range(8):
        tiny.write_clip(tmp_path / "clips" / f"{number}.wav", 0.4 + number / 10, seed=number)
    (table := tmp_path / "said.csv").write_text("\n".join(["file,text", *(f"clips/{n}.wav,ab c{n}" for n in range(8))]))
    schedule = {"policies": [{"quantize": {"calibration_samples": 4, "weights_only": True}}]}
    report = compress.run(recipe_for(folder, table, train={"epochs": 0}, schedule=schedule), out=tmp_path / "run")
    assert report["metric"] == "wer" and "audio_seconds" in report["latency"]
    assert "the usage code gives the original's answer" in [check["name"] for check in report["checks"]]


def test_case_and_punctuation_count_in_written_text_only():
    pair = "Well, it works.", "well it works"
    assert word_errors(*map(words_of, pair)) == 0 and word_errors(*map(written_words_of, pair)) == 3


def clip_features(frames):
    features = torch.randn(len(frames), 80, 100, generator=torch.Generator().manual_seed(0))
    return features.masked_fill(torch.arange(100) >= torch.tensor(frames)[:, None, None], -0.5)


def test_merged_padding_is_exact_where_its_tokens_are_alike():
    model, inputs = tiny.whisper(), {"input_features": clip_features([17, 9]), "decoder_input_ids": tiny.tokens(2, 5)}
    with torch.no_grad():
        model.get_encoder().embed_positions.weight[20:] = 0
        whole = model(**inputs)
        with merged_padding(model):
            merged = model(**inputs)
    assert merged.encoder_last_hidden_state.shape[1] == 20 + 5 + 5  # The clip, five groups of padding, and the end.
    torch.testing.assert_close(merged.logits, whole.logits, atol=1e-4, rtol=1e-4)


@pytest.mark.long
def test_files_with_merged_padding_take_clips_of_any_length():
    model, example = tiny.whisper(), {"input_features": clip_features([30, 9]), "decoder_input_ids": tiny.tokens(2, 5)}
    file = open_file(compress.export(model, example, "model.onnx", cache=True, merge_padding=True))
    file.steps = 2
    for frames, tokens in ((0, 26), (50, 42), (100, 50)):
        inputs = {"input_features": clip_features([frames]), "decoder_input_ids": tiny.tokens(1, 5)}
        with torch.no_grad(), merged_padding(model):
            wanted = model(**inputs).logits
        assert file.encoder.outputs(inputs["input_features"])[0].shape[1] == tokens
        torch.testing.assert_close(file.outputs(inputs)[0], wanted, atol=1e-3, rtol=1e-3)


def test_only_whisper_merges_its_padding():
    for model, keys in ((tiny.decoder(), {"cache": True}), (torch.nn.Embedding(50, 2), {})):
        with pytest.raises(InputError, match="only for Whisper"):
            compress.export(model, tiny.tokens(2, 5), "model.onnx", merge_padding=True, **keys)


@pytest.mark.parametrize(("probabilities", "margin"), [([0.5, 0.45, 0.05], 0.05), ([0.9, 0.1, 0.0], 0.8)])
def test_a_changed_word_counts_by_how_sure_the_original_was(probabilities, margin):
    answer = Transcript(AnswerContext(tokenizer=Numbers(), decoding=Decoding([], [1], 448)))
    was, now = torch.arange(2, 102)[None], torch.arange(2, 102)[None].index_fill(1, torch.tensor(5), 999)
    original = answer.read({"logits": torch.tensor([[probabilities]]).log(), "generated": was}, {})
    changed = answer.read({"logits": torch.tensor([[[0.0, 1.0, 0.0]]]), "generated": now}, {})
    columns = answer.compare(changed, answer.remember(original, None), None)
    assert float(columns["expected_errors"]) == pytest.approx(margin + 1 / 100, abs=1e-4)
