//! The manual. Its snippets run as tests.

macro_rules! pages {
    ($($(#[$condition:meta])? $name:ident: $file:literal,)*) => {$(
        $(#[$condition])?
        #[doc = include_str!(concat!("../docs/", $file))]
        #[doc = concat!("\n<script>\n", include_str!("manual.js"), "</script>")]
        pub mod $name {}
    )*};
}

pages! {
    api: "api.md",
    building: "building.md",
    #[cfg(feature = "candle")]
    candle: "candle.md",
    context_parallelism: "context-parallelism.md",
    launching: "launching.md",
    masks: "masks.md",
    migrating: "migrating.md",
    // Its snippets need libtorch, and run with the tests of `ringattn-tch`.
    #[cfg(not(doctest))]
    tch: "tch.md",
    training: "training.md",
}

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;
