"""`ShardwiseTrainer` on several ranks against the stock trainer in one process, with the same examples in a step."""

import fcntl
import os
import shutil
import warnings

import peft
import pytest
import torch
import transformers
from torch.testing import assert_close

import shardwise
from shardwise.errors import UsageError
from shardwise.transformers import ShardwiseTrainer, ShardwiseTrainerMixin
from tests.ranks import run_ranks

STEP_EXAMPLES = 12
TOLERANCE = {"rtol": 1e-4, "atol": 2e-5}


class ShardwiseSeq2SeqTrainer(ShardwiseTrainerMixin, transformers.Seq2SeqTrainer):
    pass


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=31, tie_word_embeddings=True, **sizes))


def lora():
    return peft.get_peft_model(llama(), peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))


def prompt_tuned():
    return peft.get_peft_model(llama(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))


def t5():
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2}
    config = transformers.T5Config(vocab_size=31, dropout_rate=0.0, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


def examples(count, seed):
    """They differ in how many tokens count, so a mean of the ranks' means would be wrong."""
    tokens = torch.randint(2, 31, (count, 8), generator=torch.Generator().manual_seed(seed))
    return [
        {"input_ids": row, "labels": row.masked_fill(torch.arange(8) < index % 5, -100)}
        for index, row in enumerate(tokens)
    ]


def make(cls, model, folder, world=1, options=None, **settings):
    settings = {
        "per_device_train_batch_size": STEP_EXAMPLES // 2 // world,
        "per_device_eval_batch_size": 6 // world,
        "gradient_accumulation_steps": 2,
        "max_steps": 6,
        "save_steps": 2,
        "logging_steps": 1,
        "learning_rate": 0.01,
        "adam_epsilon": 1e-5,  # Keeps Adam from magnifying rounding, and from hiding a wrong scale.
        "weight_decay": 0.1,
        "max_grad_norm": 0.001,
        "use_cpu": True,
        "disable_tqdm": True,
        **settings,
    }
    arguments = transformers.Seq2SeqTrainingArguments(str(folder), **settings)
    return cls(model, arguments, train_dataset=examples(48, 1), eval_dataset=examples(6, 2), **options or {})


def outcome(trainer):
    logs = [entry for entry in trainer.state.log_history if "grad_norm" in entry]
    return {
        "weights": shardwise.full_state_dict(trainer.model),
        "logs": [[entry["loss"], entry["grad_norm"], entry["learning_rate"]] for entry in logs],
        "eval_loss": trainer.evaluate()["eval_loss"],
    }


def train(cls, model, folder, world=1, resume=None, **settings):
    trainer = make(cls, model, folder, world, **settings)
    trainer.train(resume_from_checkpoint=resume and str(resume))
    if cls is not transformers.Trainer:
        assert all(isinstance(p, shardwise.ShardedTensor) for p in trainer.model_wrapped.parameters())
    return outcome(trainer)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("trainer")


# The worst evaluation counts as the best, so the model that is loaded at the end is not the last.
BEST = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "late"}
RUNS = {
    "full": (llama, {}),
    "lora": (lora, {}),
    "best": (llama, BEST),
    "best_lora": (lora, BEST),
    "checkpointed": (llama, {"activation_checkpointing": True, "save_strategy": "no"}),
}


def all_runs(cls, folder, world):
    def options():
        scores = iter([0, 1, 0, 0])
        return {"compute_metrics": lambda predictions: {"late": next(scores)}}

    results = {
        name: train(cls, build(), folder / name, world, options=options(), **settings)
        for name, (build, settings) in RUNS.items()
    }
    results["model_init"] = train(cls, None, folder / "model_init", world, options={"model_init": llama})
    return results


@pytest.fixture(scope="module")
def stock(folder):
    return all_runs(transformers.Trainer, folder / "stock", 1)


@pytest.fixture(scope="module")
def sharded(folder):
    return run_ranks(lambda rank: all_runs(ShardwiseTrainer, folder / "sharded", 2), 2)


@pytest.mark.parametrize("name", [*RUNS, "model_init"])
def test_two_ranks_match_the_stock_trainer(stock, sharded, name):
    assert all(norm > 0.001 for _, norm, _ in stock[name]["logs"]), "clipping must have been at work"
    for results in sharded:
        assert_close(results[name], stock[name], **TOLERANCE)


def test_the_best_model_is_the_one_saved_at_its_step(sharded, folder):
    saved = transformers.AutoModelForCausalLM.from_pretrained(folder / "sharded/best/checkpoint-4")
    assert_close(sharded[1]["best"]["weights"], saved.state_dict(), rtol=0, atol=0)
    assert not torch.equal(saved.lm_head.weight, sharded[1]["full"]["weights"]["lm_head.weight"])


def test_a_lora_checkpoint_holds_only_the_adapter(sharded, folder):
    checkpoint = folder / "sharded/lora/checkpoint-6"
    assert not (checkpoint / "model.safetensors").exists()
    loaded = peft.PeftModel.from_pretrained(llama(), checkpoint)
    assert_close(loaded.state_dict(), sharded[0]["lora"]["weights"], rtol=0, atol=0)


def test_prompt_tuning_trains_and_saves(tmp_path):
    expected = train(transformers.Trainer, prompt_tuned(), tmp_path / "stock", max_steps=2)
    result = run_ranks(lambda rank: train(ShardwiseTrainer, prompt_tuned(), tmp_path, 2, max_steps=2), 2)[0]
    assert_close(result, expected, **TOLERANCE)
    loaded = peft.PeftModel.from_pretrained(llama(), tmp_path / "checkpoint-2")
    assert_close(loaded.state_dict(), result["weights"], rtol=0, atol=0)


def test_three_ranks_continue_the_run(stock, sharded, folder):
    sources = [("sharded", "full", 2), ("sharded", "lora", 4), ("stock", "full", 2)]

    def job(rank):
        results = [
            train(ShardwiseTrainer, RUNS[name][0](), folder / name, 3, folder / f"{writer}/{name}/checkpoint-{step}")
            for writer, name, step in sources
        ]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            train(ShardwiseTrainer, llama(), folder / "full", 2, folder / "sharded/full/checkpoint-4")
        return results, [str(warning.message) for warning in caught]

    results, messages = run_ranks(job, 3)[0]
    for result, (_, name, _) in zip(results, sources, strict=True):
        assert_close(result, stock[name], **TOLERANCE)
    assert any("took 12 examples" in message and "takes 18 now" in message for message in messages)


def test_the_mixin_trains_generates_and_saves(tmp_path):
    def run(cls, world, options):
        trainer = make(cls, t5(), tmp_path / str(world), world, options, max_steps=2, predict_with_generate=True)
        # T5 takes the mean over each micro-batch, so its result depends on the split unless all tokens count.
        trainer.train_dataset = [{**each, "labels": each["input_ids"]} for each in trainer.train_dataset]
        trainer.train()
        trainer.save_model()
        tokens = trainer.predict(examples(6, 3), max_length=6).predictions
        return shardwise.full_state_dict(trainer.model), torch.from_numpy(tokens)

    weights, tokens = run(transformers.Seq2SeqTrainer, 1, {})
    for result in run_ranks(lambda rank: run(ShardwiseSeq2SeqTrainer, 2, {"transport": "network", "units": 1}), 2):
        assert_close(result, (weights, tokens), **TOLERANCE)
    assert_close(transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "2").state_dict(), weights, **TOLERANCE)
    assert (tmp_path / "2/training_args.bin").exists()


def test_bf16_gathers_in_bf16_and_keeps_float32_weights(stock, tmp_path):
    def job(rank):
        model, seen = llama(), set()
        layer = model.model.layers[0].mlp.up_proj
        layer.register_forward_pre_hook(lambda module, args: seen.add(module.weight.dtype))
        return train(ShardwiseTrainer, model, tmp_path, 2, bf16=True, save_strategy="no"), seen

    result, seen = run_ranks(job, 2)[0]
    assert seen == {torch.bfloat16}
    assert {weight.dtype for weight in result["weights"].values()} == {torch.float32}
    assert_close(result["logs"], stock["full"]["logs"], rtol=0.05, atol=0)


def test_settings_that_cannot_work_are_refused(tmp_path):
    def job(rank):
        if not torch.accelerator.is_available():
            with pytest.raises(UsageError, match="2 ranks, but the trainer sees 1"):
                make(ShardwiseTrainer, llama(), tmp_path, use_cpu=False)
        with pytest.raises(UsageError, match="save_on_each_node"):
            make(ShardwiseTrainer, llama(), tmp_path, save_on_each_node=True)
        with pytest.raises(UsageError, match="remove fsdp="):
            make(ShardwiseTrainer, llama(), tmp_path, fsdp=True)
        with pytest.raises(UsageError, match="stage=7"):
            make(ShardwiseTrainer, llama(), tmp_path, options={"stage": 7})
        with pytest.raises(UsageError, match=r"model\.norm\.weight is trained but not sharded"):
            make(ShardwiseTrainer, llama(), tmp_path, options={"ignore": ["model.norm"]})
        with pytest.warns(UserWarning, match="sharded already.*stage="):
            make(ShardwiseTrainer, shardwise.shard(llama()), tmp_path, options={"stage": 2})

    run_ranks(job, 2)
    with pytest.raises(UsageError, match="list ShardwiseTrainerMixin first"):
        type("Backwards", (transformers.Seq2SeqTrainer, ShardwiseTrainerMixin), {})


def mixtral():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.MixtralConfig(vocab_size=31, num_key_value_heads=2, num_local_experts=3, **sizes)
    return transformers.MixtralForCausalLM(config)


def test_experts_resume_whichever_keys_their_checkpoint_has(tmp_path):
    expected = train(transformers.Trainer, mixtral(), tmp_path / "stock")["weights"]
    shutil.copytree(tmp_path / "stock/checkpoint-4", tmp_path / "fused")
    stored = transformers.MixtralForCausalLM.from_pretrained(tmp_path / "fused")
    stored.save_pretrained(tmp_path / "fused", save_original_format=False)

    def job(rank):
        starts = ["stock/checkpoint-2", "own/checkpoint-4", "fused"]
        return [
            train(ShardwiseTrainer, mixtral(), tmp_path / "own", 2, tmp_path / start)["weights"] for start in starts
        ]

    assert_close(run_ranks(job, 2)[1], [expected] * 3, **TOLERANCE)


class SavesInItsOwnWay(transformers.Trainer):
    def save_model(self, output_dir=None, _internal_call=False):
        if self.args.should_save:
            self.model.save_pretrained(f"{output_dir}/inner")


def test_a_subclass_saves_with_its_own_code_and_a_busy_folder_is_refused(tmp_path):
    def job(rank):
        trainer = make(type("Own", (ShardwiseTrainerMixin, SavesInItsOwnWay), {}), llama(), tmp_path, 2, max_steps=2)
        trainer.train()
        (tmp_path / "busy").mkdir(exist_ok=True)
        if rank == 1:
            fcntl.flock(os.open(tmp_path / "busy", os.O_RDONLY), fcntl.LOCK_EX)
        with pytest.raises(shardwise.ShardwiseError, match="another job is writing"):
            make(ShardwiseTrainer, llama(), tmp_path / "busy", 2).train()
        return shardwise.full_state_dict(trainer.model)

    trained = run_ranks(job, 2)[1]
    assert_close(transformers.LlamaForCausalLM.from_pretrained(tmp_path / "checkpoint-2/inner").state_dict(), trained)
    assert not os.listdir(tmp_path / "busy")
