use std::collections::HashMap;

use ringattn_support::parity::{self, CASES, read_results};
use safetensors::SafeTensors;

use super::*;

/// The output file, or the exit status and the line on standard error.
fn replay(input: &[u8], options: &str) -> Result<Vec<u8>, (u8, String)> {
    let folder = tempfile::tempdir().unwrap();
    let (from, to) = (folder.path().join("input"), folder.path().join("output"));
    std::fs::write(&from, input).unwrap();
    let words = ["attend".into(), from.into(), to.clone().into()].into_iter();
    let outcome = attend(words.chain(options.split_whitespace().map(Into::into)));
    assert_eq!(to.exists(), outcome.is_ok());
    outcome.map(|()| std::fs::read(to).unwrap())
}

#[track_caller]
fn assert_refused(input: &[u8], options: &str, status: u8, words: &str) {
    let (found, line) = replay(input, options).map(drop).unwrap_err();
    assert!(found == status && line.contains(words) && !line.contains('\n'), "{found}: {line}");
}

fn replay_every_case(device: &str) -> Result<()> {
    for (name, input) in CASES {
        let expected = parity::expected(input, &read_problem(input)?)?;
        for layout in [
            "",
            "--ranks 3 --strategy ring --sharding zigzag --heads-k-stride 1",
            "--ranks 3 --strategy all-gather --sharding contiguous",
            "--ranks 3 --strategy ulysses",
        ] {
            let options = format!("--device {device} {layout}");
            let output = replay(input, &options).map_err(|(_, line)| anyhow::anyhow!(line));
            let check = output.and_then(|output| expected.check(&read_results(&output, "")?));
            check.with_context(|| format!("{name} {options}"))?;
        }
    }
    Ok(())
}

#[test]
fn parity_on_cpu() -> Result<()> {
    replay_every_case("cpu")
}

#[test]
#[cfg_attr(not(feature = "emulator"), ignore = "needs the feature `emulator`")]
fn parity_on_emulated_sm90() -> Result<()> {
    replay_every_case("emulated-sm90")
}

#[test]
#[cfg_attr(not(feature = "emulator"), ignore = "needs the feature `emulator`")]
fn parity_on_emulated_sm80() -> Result<()> {
    replay_every_case("emulated-sm80")
}

type Entry = (&'static str, Dtype, &'static [usize]);

/// Documents of 1 and 2 tokens with i64 offsets. `changes` add or replace tensors, of zeros.
fn file(changes: &[Entry], metadata: &[(&str, &str)]) -> Vec<u8> {
    let entries = ["q", "k", "v"].map(|name| (name, Dtype::F32, &[3, 2, 4][..]));
    let (zeros, offsets) = ([0; 256], [0_i64, 1, 3].map(i64::to_le_bytes));
    let offsets = TensorView::new(Dtype::I64, vec![3], offsets.as_flattened()).unwrap();
    let mut views = HashMap::from([("cu_seqlens", offsets)]);
    for &(name, dtype, shape) in entries.iter().chain(changes) {
        let bytes = &zeros[..shape.iter().product::<usize>() * dtype.bitsize() / 8];
        views.insert(name, TensorView::new(dtype, shape.to_vec(), bytes).unwrap());
    }
    let options = metadata.iter().map(|&(name, value)| (name.into(), value.into()));
    safetensors::serialize(views, (!metadata.is_empty()).then(|| options.collect())).unwrap()
}

#[test]
fn takes_files_as_pytorch_users_save_them() -> Result<()> {
    let off = [("window_left", "-1"), ("softcap", "0.0"), ("scale", "None"), ("format", "pt")];
    let ln_2 = f64::from(2_f32.ln());
    for (metadata, lse) in [
        (&[][..], [0.0, ln_2, ln_2]),
        (&off, [0.0, ln_2, ln_2]),
        (&[("causal", "True")], [0.0, 0.0, ln_2]),
    ] {
        let output = replay(&file(&[], metadata), "").unwrap();
        assert_eq!(read_results(&output, "")?.lse, lse.repeat(2));
        let output = SafeTensors::deserialize(&output)?;
        assert_eq!((output.len(), output.tensor("lse")?.shape()), (2, &[2, 3][..]));
    }
    Ok(())
}

#[test]
fn names_what_is_wrong_with_a_tensor() {
    let cases: [(&[Entry], &str); 11] = [
        (&[("bias", Dtype::F32, &[1]), ("mask", Dtype::U8, &[1])], r#"["bias", "mask"]"#),
        (&[("q", Dtype::F32, &[1, 3, 2, 4])], "q has shape [1, 3, 2, 4], but needs [tokens, heads"),
        (&[("k", Dtype::F32, &[3, 2, 5])], "[3, 2, 5], but needs [keys = 3, KV heads, dim = 4]"),
        (&[("v", Dtype::F16, &[3, 2, 4])], "v is f16, but q is f32"),
        (&[("v", Dtype::F32, &[3, 2, 0])], "v_dim is 0"),
        (&[("q", Dtype::F64, &[3, 2, 4])], "q is F64"),
        (&[("cu_seqlens", Dtype::F32, &[3])], "cu_seqlens is F32"),
        (&[("d_lse", Dtype::F32, &[2, 3])], "no d_out"),
        (&[("parents", Dtype::I32, &[2])], "parents[0] is 0"),
        (&[("seqused", Dtype::I32, &[3])], "the length of seqused is 3"),
        (&[("seqused_k", Dtype::I64, &[1])], "the length of seqused_k is 1"),
    ];
    for (changes, words) in cases {
        assert_refused(&file(changes, &[]), "", 1, words);
    }
}

#[test]
fn names_what_is_wrong_with_a_range() {
    let with_range = |queries: [i32; 2], keys: [i32; 2], kind: i32| {
        let good = file(&[], &[]);
        let mut tensors = SafeTensors::deserialize(&good).unwrap().tensors();
        let lists = [("q_ranges", &queries[..]), ("k_ranges", &keys), ("range_kinds", &[kind])];
        tensors.extend(lists.map(|(name, values)| {
            let shape = if values.len() == 2 { vec![1, 2] } else { vec![1] };
            (name.into(), TensorView::new(Dtype::I32, shape, bytemuck::cast_slice(values)).unwrap())
        }));
        safetensors::serialize(tensors, None).unwrap()
    };
    replay(&with_range([1, 3], [1, 2], 3), "").unwrap();
    assert_refused(&with_range([1, 3], [1, 3], 4), "", 1, "range_kinds[0] is 4");
    assert_refused(&with_range([-1, 3], [1, 3], 0), "", 1, "q_ranges[0] is -1..3");
    assert_refused(&with_range([3, 1], [1, 3], 0), "", 1, "queries of ranges[0] are 3..1");
    assert_refused(&with_range([1, 3], [0, 3], 0), "", 1, "keys of ranges[0] are 0..3");
    assert_refused(
        &file(&[("q_ranges", Dtype::I32, &[1, 2])], &[]),
        "",
        1,
        "no tensor range_kinds",
    );
    let uneven: [Entry; 2] = [("range_kinds", Dtype::I32, &[2]), ("q_ranges", Dtype::I32, &[1, 2])];
    assert_refused(&file(&uneven, &[]), "", 1, "needs [ranges = 2, ends = 2]");
}

#[test]
fn names_what_is_wrong_with_a_file_or_option() {
    let good = file(&[], &[]);
    for length in [0, 5, 20, good.len() - 1] {
        assert_refused(&good[..length], "", 1, "truncated");
    }
    assert_refused(b"PK\x03\x04 as torch.save writes it", "", 1, "not a safetensors file");
    assert_refused(&file(&[], &[("dropout_p", "0.1")]), "", 1, "dropout_p");
    assert_refused(&file(&[], &[("causal", "maybe")]), "", 1, "causal is \"maybe\"");
    assert_refused(&good, "--heads-k-stride 3", 1, "heads_k_stride is 3");
    assert_refused(&good, "--ranks 0", 2, "--ranks");
    assert_refused(&good, "--strategy star", 2, "ring, all-gather, ulysses");
}
