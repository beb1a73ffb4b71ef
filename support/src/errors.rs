//! How examples report an error, and how tests expect one.

use std::fmt::Display;
use std::process::ExitCode;

/// A failure is one line on standard error, and status 1.
pub fn exit_code(outcome: anyhow::Result<()>) -> ExitCode {
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}

/// Asserts an error whose message contains `expected`.
#[track_caller]
pub fn assert_refused<T>(result: Result<T, impl Display>, expected: &str) {
    let message = result.err().expect("it was accepted").to_string();
    assert!(message.contains(expected), "{message}");
}
