//! The rendezvous, over loopback.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::{Command, Stdio};

use super::*;

fn connect_once_listening(loopback: &Loopback) -> TcpStream {
    loop {
        match TcpStream::connect(loopback.address()) {
            Ok(stream) => return stream,
            Err(_) => std::thread::sleep(Duration::from_millis(5)),
        }
    }
}

#[test]
fn strangers_and_other_jobs_neither_block_nor_join() {
    let loopback = Loopback::reserve();
    let outcomes = on_threads(0..2, |rank| {
        let mut strangers = Vec::new();
        if rank == 1 {
            // One stays silent, one hangs up, and one talks nonsense.
            strangers.extend([(); 3].map(|()| connect_once_listening(&loopback)));
            strangers.remove(1);
            strangers[1].write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();

            let mut other_job = loopback.variables(1, 2);
            other_job.push(("SLURM_JOB_ID", "77".into()));
            assert_says(
                &start(&launch::read(&other_job)?, LONG),
                &["another job", "SLURM_JOB_ID=77"],
            );
            assert_says(
                &start(&loopback.launch(1, 3), LONG),
                &["another job", "2 ranks", "3 ranks"],
            );
            assert_says(&start(&loopback.launch(0, 2), LONG), &["cannot listen", "RINGATTN_PORT"]);
        }
        ring_step(&OnStream(start(&loopback.launch(rank, 2), LONG)?))
    });
    assert_eq!(outcomes, [Ok(1), Ok(0)]);
}

#[test]
fn two_processes_with_one_rank_fail_the_rendezvous() {
    let loopback = Loopback::reserve();
    for outcome in on_threads([0, 1, 1], |rank| start(&loopback.launch(rank, 3), LONG)) {
        assert_says(&outcome, &["two processes are rank 1"]);
    }
}

#[test]
fn missing_ranks_are_named_to_those_who_came() {
    let loopback = Loopback::reserve();
    for outcome in on_threads([0, 2], |rank| start(&loopback.launch(rank, 4), SHORT)) {
        assert_says(&outcome, &["waiting for ranks 1, 3"]);
    }
    assert_says(&start(&loopback.launch(1, 2), SHORT / 20), &["waiting for rank 0 at 127.0.0.2:"]);
}

#[test]
fn another_program_on_the_port_is_sent_nothing() {
    for (greeting, words) in [("", "gave up"), ("SSH-2.0-something\r\n", "that is not rank 0")] {
        let loopback = Loopback::reserve();
        let listener = TcpListener::bind(loopback.address()).unwrap();
        let program = std::thread::spawn(move || {
            let (mut stream, _) = listener.accept().unwrap();
            stream.write_all(greeting.as_bytes()).unwrap();
            stream.read(&mut [0]).unwrap_or(0)
        });
        assert_says(&start(&loopback.launch(1, 2), SHORT / 4), &[words]);
        assert_eq!(program.join().unwrap(), 0);
    }
}

/// The victim is this same test in a child process. It meets the others and then idles, so they are
/// inside NCCL, waiting for it, when it is killed.
#[test]
fn a_killed_process_is_named_to_all() {
    const IS_VICTIM: &str = "RINGATTN_TEST_VICTIM";
    const READY: u8 = 0;
    if std::env::var_os(IS_VICTIM).is_some() {
        let _wires = super::super::rendezvous::meet(&Launch::from_env().unwrap(), LONG).unwrap();
        std::io::stderr().write_all(&[READY]).unwrap();
        return std::thread::sleep(LONG);
    }
    let loopback = Loopback::reserve();
    let mut victim = Command::new(std::env::current_exe().unwrap())
        .arg("a_killed_process_is_named_to_all")
        .envs(loopback.variables(2, 4))
        .env(IS_VICTIM, "1")
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let killer = std::thread::spawn(move || {
        _ = victim.stderr.take().unwrap().read(&mut [0]);
        victim.kill().and_then(|()| victim.wait())
    });
    for outcome in on_threads([0, 1, 3], |rank| start(&loopback.launch(rank, 4), LONG)) {
        assert_says(&outcome, &["rank 2 failed: its process was killed"]);
    }
    assert!(!killer.join().unwrap().unwrap().success());
}
