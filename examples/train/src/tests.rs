//! However a step is split, it gives the same loss and gradients.

use std::fs;

use approx::{abs_diff_eq, assert_abs_diff_eq};
use candle_core::Tensor;
use clap::Parser;

use crate::checkpoint::{Checkpoint, TINY_CONFIG};
use crate::trainer::Step;
use crate::{Options, launch};

const TEXT: &str = "The tide turns at noon.\n\nBread needs time.\n\nOwls\n\n\
                    Pears ripen early on the south wall.\n\nThe night train is late.";

fn options(arguments: &str) -> Options {
    Options::parse_from(format!("train --gpus 0 {arguments}").split_whitespace())
}

fn train_on(text: &str, arguments: &str) -> Vec<Step> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, text).unwrap();
    let options = Options { text: Some(file.path().into()), ..options(arguments) };
    launch::train(&options, Ok).unwrap()
}

fn values(tensor: &Tensor) -> Vec<f32> {
    tensor.flatten_all().unwrap().to_vec1().unwrap()
}

/// Losses agree to 1e-4, and each parameter's gradient to 1e-4 of its largest element.
fn assert_same(found: &[Step], expected: &[Step], case: &str) {
    assert_eq!(found.len(), expected.len());
    for (found, expected) in found.iter().zip(expected) {
        let case = format!("{case}, step {}", found.number);
        assert!(
            abs_diff_eq!(found.loss, expected.loss, epsilon = 1e-4),
            "{case}: loss {}",
            found.loss
        );
        let norms = [found.gradient_norm, expected.gradient_norm];
        assert!(
            abs_diff_eq!(norms[0], norms[1], epsilon = 1e-4 * norms[1]),
            "{case}: norms {norms:?}"
        );
        assert!(found.gradients.keys().eq(expected.gradients.keys()), "{case}");
        for (name, gradient) in &expected.gradients {
            let (found, expected) = (values(&found.gradients[name]), values(gradient));
            let bound = 1e-4 * expected.iter().fold(0_f32, |most, value| most.max(value.abs()));
            assert!(abs_diff_eq!(found[..], expected[..], epsilon = bound), "{case}: {name}");
        }
    }
}

fn check_task(task: &str) {
    let steps = train_on(TEXT, &format!("--tiny --task {task} --steps 6"));
    for name in Checkpoint::tiny(0).unwrap().weights.keys() {
        let gradient = values(&steps[0].gradients[name]);
        assert!(gradient.iter().any(|value| value.abs() > 1e-6), "{name} has no gradient");
    }
    let losses = Vec::from_iter(steps.iter().map(|step| step.loss));
    assert!(losses[5] < losses[0] - 0.05, "the loss does not fall: {losses:?}");

    for split in [
        "--unfused",
        "--ranks 2",
        "--ranks 3",
        "--ranks 4",
        "--ranks 4 --degree 2",
        "--ranks 3 --recompute",
        "--ranks 2 --token-budget 110",
    ] {
        let found = train_on(TEXT, &format!("--tiny --task {task} --steps 3 {split}"));
        assert_same(&found, &steps[..3], split);
    }
}

#[test]
fn sft() {
    check_task("sft");
}

#[test]
fn dpo() {
    check_task("dpo");
}

#[test]
fn grpo() {
    check_task("grpo");
}

#[test]
fn ranks_without_labels_and_groups_without_samples_take_part() {
    for task in ["sft", "dpo", "grpo"] {
        let run = |split| train_on("Owl", &format!("--tiny --task {task} --steps 2 {split}"));
        let expected = run("--ranks 1");
        assert_same(&run("--ranks 8 --degree 4"), &expected, task);
        assert_same(&run("--ranks 8 --degree 4 --recompute"), &expected, task);
    }
}

#[test]
fn half_precision_trains() {
    let [half, single] = ["f16", "f32"]
        .map(|dtype| train_on(TEXT, &format!("--tiny --steps 3 --ranks 2 --dtype {dtype}")));
    assert_abs_diff_eq!(half[2].loss, single[2].loss, epsilon = 0.01);
}

#[cfg(feature = "candle-cuda")]
#[test]
fn bf16_on_a_gpu_follows_the_cpu() {
    for task in ["sft", "dpo", "grpo"] {
        let [on_cpu, on_gpu] = [0, 1].map(|gpus| {
            let options = options(&format!("--tiny --task {task} --steps 3 --ranks 2"));
            launch::train(&Options { gpus, ..options }, |step| Ok(step.loss)).unwrap()
        });
        assert!(
            on_gpu[2] < on_gpu[0] && abs_diff_eq!(on_gpu[2], on_cpu[2], epsilon = 0.05),
            "{task}: {on_gpu:?}"
        );
    }
}

#[test]
fn it_writes_a_plot_and_weights_that_load_from_a_folder() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name| folder.path().join(name);
    let (plot, save) = (path("plots/loss.svg"), Some(path("model.safetensors")));
    crate::run(&Options { plot, save, ..options("--tiny --steps 1 --batch 1") }).unwrap();
    assert!(fs::read_to_string(path("plots/loss.svg")).unwrap().contains("<svg"));

    let tokenizer = r#"{"model": {"type": "BPE", "vocab": {"a": 0, "b": 1}, "merges": []}}"#;
    fs::write(path("tokenizer.json"), tokenizer).unwrap();
    let load = |config: &str| {
        fs::write(path("config.json"), config).unwrap();
        Checkpoint::load(folder.path().to_str().unwrap()).map_err(|error| format!("{error:#}"))
    };
    let trained = load(TINY_CONFIG).unwrap();
    assert_eq!(trained.tokenize("abba").unwrap(), [0, 1, 1, 0]);
    for (name, initial) in Checkpoint::tiny(0).unwrap().weights {
        assert_ne!(values(&trained.weights[&name]), values(&initial), "{name}");
    }

    for (from, to, expected) in [
        ("llama", "gpt2", "its type is gpt2"),
        ("128", "96", "is [64, 128], but must be [64, 96]"),
        (r#"layers": 2"#, r#"layers": 3"#, "model.layers.2.input_layernorm.weight is missing"),
    ] {
        let message = load(&TINY_CONFIG.replace(from, to)).err().unwrap();
        assert!(message.contains(expected), "{message}");
    }
    fs::write(path("model.safetensors"), "cut short").unwrap();
    let message = load(TINY_CONFIG).err().unwrap();
    assert!(message.contains("model.safetensors") && message.lines().count() == 1, "{message}");
}

#[test]
fn bad_input_gives_one_clear_line() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name| folder.path().join(name);
    fs::write(path("empty.txt"), " \n").unwrap();
    let with_text = |name| Options { text: Some(path(name)), ..options("--tiny") };
    let cases = [
        (Options { model: path("gone").display().to_string(), ..options("") }, "gone/config.json"),
        (with_text("empty.txt"), "empty.txt has no text"),
        (with_text("gone.txt"), "cannot read"),
        (options("--tiny --ranks 4 --degree 3"), "degree is 3, but must be a divisor"),
        (options("--tiny --ranks 0"), "the number of ranks is 0"),
        (options("--tiny --ranks 2 --token-budget 9"), "the token budget is 9"),
        (options("--tiny --dtype bf16"), "bf16 needs a GPU"),
    ];
    for (options, expected) in cases {
        let message = format!("{:#}", crate::run(&options).unwrap_err());
        assert!(message.contains(expected) && message.lines().count() == 1, "{message}");
    }
}
