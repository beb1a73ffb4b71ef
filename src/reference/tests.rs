use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::*;

/// Two heads over one KV head, with dims 3 and 2.
#[derive(Clone)]
struct Problem {
    documents: Documents,
    config: Config,
    /// q, k, v and sinks.
    inputs: [Vec<f64>; 4],
    d_out: Vec<f64>,
    d_lse: Vec<f32>,
}

impl Problem {
    fn new(documents: Documents, options: fn(Config) -> Config) -> Self {
        let mut random = ChaCha8Rng::seed_from_u64(1);
        // Multiples of 1/64 stay exact in f32 when a step is added.
        let mut values =
            |count| Vec::from_iter((0..count).map(|_| random.random_range(-96..96) as f64 / 64.0));
        let (rows, keys) = (documents.rows(), documents.key_rows());
        Self {
            inputs: [rows * 6, keys * 3, keys * 2, 2].map(&mut values),
            d_out: values(rows * 4),
            d_lse: narrow(&values(rows * 2)),
            config: options(Config::new(2, 1, 3).v_dim(2)),
            documents,
        }
    }

    fn evaluate(&self, how: impl Fn(Reference<'_, f64>) -> Result<Results>) -> Results {
        let [q, k, v, sinks] = &self.inputs;
        let reference = Reference::new(&self.documents, &self.config, q, k, v).seed(5);
        how(reference.sinks(&narrow(sinks)).d_out(&self.d_out).d_lse(&self.d_lse)).unwrap()
    }

    fn loss(&self) -> f64 {
        let Results { out, lse, .. } = self.evaluate(|reference| reference.all());
        let of_out = out.iter().zip(&self.d_out).map(|(value, weight)| value * weight);
        let of_lse = lse.iter().zip(&self.d_lse).map(|(value, &weight)| value * f64::from(weight));
        of_out.chain(of_lse.filter(|term| term.is_finite())).sum()
    }
}

fn narrow(values: &[f64]) -> Vec<f32> {
    values.iter().map(|&value| value as f32).collect()
}

fn problems() -> Result<[Problem; 4]> {
    let documents = Documents::from_lengths(&[3, 0, 5, 2])?;
    let shared_prefixes = documents.clone().with_parents(&[-1, 0, 1, 0])?;
    let cross = documents.clone().with_keys(&[0, 1, 3, 10, 10], 11)?;
    Ok([
        Problem::new(documents.clone().padded_to(12)?, |config| config.dropout(0.3)),
        Problem::new(shared_prefixes, |config| {
            config.causal().window_left(4).softcap(0.7).scale(0.9)
        }),
        Problem::new(cross, |config| config.causal().alibi([0.5, 0.1])),
        Problem::new(documents.with_prefix_lm(&[2, 0, 4, 0])?, |config| config.causal().chunked(3)),
    ])
}

#[test]
fn gradients_match_finite_differences() -> Result<()> {
    const STEP: f64 = 1.0 / 65536.0;
    for problem in problems()? {
        let Results { d_q, d_k, d_v, d_sinks, .. } = problem.evaluate(|reference| reference.all());
        for (input, gradient) in [d_q, d_k, d_v, d_sinks].iter().enumerate() {
            let slope = |element: usize| {
                let [above, below] = [STEP, -STEP].map(|step| {
                    let mut moved = problem.clone();
                    moved.inputs[input][element] += step;
                    moved.loss()
                });
                (above - below) / (2.0 * STEP)
            };
            let slopes = Vec::from_iter((0..problem.inputs[input].len()).map(slope));
            assert!(
                largest_error(gradient, &slopes) < 1e-7,
                "input {input} of {:?}",
                problem.config
            );
        }
    }
    Ok(())
}

#[test]
fn sampled_rows_equal_those_of_the_whole() -> Result<()> {
    let rows = [0, 2, 4, 9];
    let pick =
        |values: &[f64], width: usize| rows.map(|row| &values[row * width..][..width]).concat();
    for problem in problems()? {
        let all = problem.evaluate(|reference| reference.all());
        let queries = problem.evaluate(|reference| reference.queries(&rows));
        let keys = problem.evaluate(|reference| reference.keys(&rows, &all.out, &narrow(&all.lse)));
        let lse = all.lse.chunks(problem.documents.rows()).flat_map(|head| pick(head, 1));
        for (sampled, whole) in [
            (queries.out, pick(&all.out, 4)),
            (queries.lse, lse.collect()),
            (queries.d_q, pick(&all.d_q, 6)),
            (keys.d_k, pick(&all.d_k, 3)),
            (keys.d_v, pick(&all.d_v, 2)),
        ] {
            assert!(largest_error(&sampled, &whole) < 1e-6, "{:?}", problem.config);
        }
    }
    Ok(())
}

#[test]
fn wrong_lengths_and_rows_are_named() -> Result<()> {
    let (documents, config) = (Documents::from_lengths(&[2])?, Config::new(1, 1, 1));
    let reference = Reference::new(&documents, &config, &[0.0; 2], &[0.0; 2], &[0.0; 2]);
    assert!(matches!(reference.d_out(&[0.0]).all(), Err(Error::Tensor { name: "d_out", .. })));
    assert!(matches!(reference.queries(&[1, 1]), Err(Error::Entry { index: 1, .. })));
    assert!(matches!(reference.queries(&[2]), Err(Error::Entry { index: 0, .. })));
    Ok(())
}

#[test]
fn the_comparer_is_not_blind() {
    let exact = vec![1.0; 5000];
    let with = |value: f64| [&exact[1..], &[value]].concat();
    assert_eq!(largest_error(&with(1.5), &exact), 0.5);
    assert_eq!(largest_error(&with(f64::NEG_INFINITY), &with(f64::NEG_INFINITY)), 0.0);
    for (actual, expected) in [
        (with(f64::NAN), with(1.0)),
        (with(1.0), with(f64::NAN)),
        (with(f64::NAN), with(f64::NAN)),
        (with(1.0), with(f64::NEG_INFINITY)),
        (vec![1.0], with(1.0)),
    ] {
        assert_eq!(largest_error(&actual, &expected), f64::INFINITY);
    }
    assert!(tolerance(&with(f64::NEG_INFINITY), &with(f64::NAN), DType::Bf16) < 0.005);
}
