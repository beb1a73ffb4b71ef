//! Arbitrary offsets, shapes and options give a right result or a typed error, never a panic.

use proptest::prelude::{Just, Strategy as Generator, any};
use proptest::test_runner::{Config as Settings, RngSeed, TestRunner};
use proptest::{collection, option, prop_oneof};
use ringattn::reference::{Reference, largest_error, tolerance};
use ringattn::*;
use ringattn_support::problem::{Array, seeded};

use crate::fixture::devices;

fn extreme() -> impl Generator<Value = usize> {
    prop_oneof![Just(0), Just(usize::MAX), Just(1 << 31), Just(1 << 32), any::<usize>()]
}

fn mostly(usual: impl Generator<Value = usize> + 'static) -> impl Generator<Value = usize> {
    prop_oneof![30 => usual, 1 => extreme()]
}

fn float(usual: impl Generator<Value = f32> + 'static) -> impl Generator<Value = Option<f32>> {
    let odd = prop_oneof![
        Just(f32::NAN),
        Just(f32::INFINITY),
        Just(-1.0),
        Just(0.0),
        Just(f32::MAX),
        Just(1e-40)
    ];
    option::weighted(0.3, prop_oneof![8 => usual, 1 => odd])
}

#[derive(Debug)]
struct Request {
    offsets: Vec<i64>,
    padding: usize,
    parents: Option<Vec<i64>>,
    /// KV heads, group, head dim and v dim.
    shape: [usize; 4],
    causal: bool,
    /// Sliding window, right window, chunk and `heads_k_stride`.
    counts: [Option<usize>; 4],
    /// Scale, softcap and dropout.
    floats: [Option<f32>; 3],
    ranks: usize,
    strategy: Option<usize>,
    /// How far the tensors' number of rows is from the plan's.
    extra_rows: usize,
}

fn request() -> impl Generator<Value = Request> {
    let step = prop_oneof![40 => 0..30i64, 1 => -3..0i64, 1 => Just(1 << 40), 1 => Just(i64::MIN)];
    let documents = collection::vec((step, -1..2i64), 0..5);
    let dim = || mostly(prop_oneof![9 => Just(8), 9 => Just(24), 1 => 1..20usize]);
    let count = || option::weighted(0.25, mostly(1..3usize));
    let shape = (mostly(1..3usize), mostly(1..4usize), dim(), dim());
    let dropout = float(0.0..0.9f32);
    let options =
        ([count(), count(), count(), count()], (float(0.05..0.5f32), float(1.0..9f32), dropout));
    let ranks = (mostly(1..5usize), option::of(0..7usize));
    (documents, mostly(0..3usize), any::<[bool; 2]>(), shape, options, ranks, 0..20usize).prop_map(
        move |(
            documents,
            padding,
            [shares, causal],
            shape,
            (counts, floats),
            (ranks, strategy),
            luck,
        )| {
            let ends = documents.iter().scan(0_i64, |end, (step, _)| {
                *end = end.saturating_add(*step);
                Some(*end)
            });
            let parents = documents
                .iter()
                .enumerate()
                .map(|(index, (_, parent))| if index == 0 { -1 } else { *parent });
            Request {
                offsets: std::iter::once(0).chain(ends).collect(),
                padding,
                parents: shares.then(|| parents.collect()),
                shape: shape.into(),
                causal,
                counts,
                floats: floats.into(),
                ranks,
                strategy,
                extra_rows: usize::from(luck == 0),
            }
        },
    )
}

impl Request {
    fn config(&self) -> Config {
        let [kv_heads, group, dim, v_dim] = self.shape;
        let mut config = Config::new(kv_heads.saturating_mul(group), kv_heads, dim).v_dim(v_dim);
        let counts =
            [Config::sliding_window, Config::window_right, Config::chunked, Config::heads_k_stride];
        for (value, set) in self.counts.into_iter().zip(counts) {
            config = value.into_iter().fold(config, set);
        }
        for (value, set) in
            self.floats.into_iter().zip([Config::scale, Config::softcap, Config::dropout])
        {
            config = value.into_iter().fold(config, set);
        }
        let strategy = self.strategy.map(|index| match index {
            4 => Strategy::Ring,
            5 => Strategy::AllGather,
            6 => Strategy::Ulysses,
            ranks_per_node => Strategy::Hybrid { ranks_per_node },
        });
        strategy
            .into_iter()
            .fold(if self.causal { config.causal() } else { config }, Config::strategy)
    }

    /// Panics if a result is wrong.
    fn run(&self, open: fn() -> Device, dtype: DType) -> Result<()> {
        let mut documents = Documents::from_cu_seqlens(&self.offsets)?;
        if let Some(parents) = &self.parents {
            documents = documents.with_parents(parents)?;
        }
        let (rows, config) = (documents.tokens().saturating_add(self.padding), self.config());
        let documents = documents.padded_to(rows)?;
        let sharding = Sharding::balanced(&documents, &[&config], self.ranks)?;

        let [kv_heads, group, dim, v_dim] = self.shape;
        let shapes = [
            [kv_heads * group, dim],
            [kv_heads, dim],
            [kv_heads, v_dim],
            [kv_heads * group, v_dim],
        ];
        let mut random = seeded(0);
        let data =
            shapes.map(|[heads, dim]| Array::random([rows, heads, dim], dtype, &mut random).values);
        let shards = Threads::run(self.ranks, |threads| {
            let (device, rank) = (open(), threads.rank());
            let attention = Attention::new(device.clone(), threads)?;
            let plan = attention.plan(&sharding, &config)?;
            let [q, k, v, d_out] = [0, 1, 2, 3].map(|index| {
                let shape = [plan.rows() + self.extra_rows, shapes[index][0], shapes[index][1]];
                let mut shard = sharding.shard(rank, &data[index], f32::NAN).unwrap();
                shard.resize(shape.iter().product(), 0.0);
                Tensor::from_f32(&device, &shard, dtype, shape).unwrap()
            });
            let inputs = Inputs::new(&q, &k, &v).seed(9);
            let saved = attention.forward(&plan, &inputs)?;
            let gradients = attention.backward(&plan, &inputs, &saved, &d_out)?;
            [saved.out, gradients.q, gradients.k, gradients.v]
                .iter()
                .map(Tensor::to_f32)
                .collect::<Result<Vec<_>>>()
        })?;

        let reference = Reference::new(&documents, &config, &data[0], &data[1], &data[2])
            .d_out(&data[3])
            .seed(9);
        let [exact, plain] = [reference, reference.rounded_to(dtype)].map(|reference| {
            let results = reference.all().unwrap();
            [results.out, results.d_q, results.d_k, results.d_v]
        });
        for index in 0..4 {
            let actual = sharding
                .unshard(&Vec::from_iter(shards.iter().map(|shard| &shard[index])), 0.0)
                .unwrap();
            let error = largest_error(&actual, &exact[index]);
            let bound = tolerance(&exact[index], &plain[index], dtype);
            assert!(
                error <= bound,
                "result {index} is off by {error}, past {bound}, in {dtype} on {:?}",
                open()
            );
        }
        Ok(())
    }
}

#[test]
fn any_request_is_answered_rightly_or_refused() {
    let trials =
        devices().into_iter().flat_map(|open| [(open, 150, DType::F16), (open, 150, DType::Bf16)]);
    for (open, cases, dtype) in
        std::iter::once((Device::cpu as fn() -> Device, 3000, DType::F32)).chain(trials)
    {
        let settings = Settings {
            cases,
            rng_seed: RngSeed::Fixed(7),
            failure_persistence: None,
            ..Settings::default()
        };
        let answered = std::cell::Cell::new(0);
        let outcome = TestRunner::new(settings).run(&request(), |request| {
            match request.run(open, dtype) {
                Ok(()) => answered.set(answered.get() + 1),
                Err(
                    Error::Entry { .. }
                    | Error::Invalid { .. }
                    | Error::Tensor { .. }
                    | Error::Limit { .. }
                    | Error::Unsupported(_),
                ) => {}
                Err(fault) => panic!("{fault}"),
            }
            Ok(())
        });
        outcome.unwrap();
        assert!(
            (cases / 5..cases * 4 / 5).contains(&answered.get()),
            "{} of {cases} were answered",
            answered.get()
        );
    }
}
