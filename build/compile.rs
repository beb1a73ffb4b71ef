//! Runs compilers in parallel, and only on what has changed.

use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::{env, fs, thread};

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Reads a setting, and rebuilds when it changes.
pub fn setting(name: &str) -> Option<String> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var(name).ok().filter(|value| !value.is_empty())
}

pub fn out_dir() -> PathBuf {
    env::var_os("OUT_DIR").expect("cargo sets OUT_DIR").into()
}

/// The files of `folder` that end in `extension`, sorted.
pub fn sources(folder: &str, extension: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
    paths.retain(|path| path.extension().is_some_and(|found| found == extension));
    paths.sort();
    paths
}

/// One run of a compiler.
pub struct Job {
    /// Complete but for `-o`.
    pub command: Command,
    /// The files that it reads, apart from those that they include. The first names the output.
    pub sources: Vec<PathBuf>,
    pub extension: &'static str,
}

pub struct Compiled {
    pub output: PathBuf,
    /// What the compiler printed.
    pub log: String,
}

/// Returns results in the order of `jobs`. Outputs are named by a hash of all that went into them.
pub fn run(jobs: Vec<Job>, compiler_version: &str) -> Result<Vec<Compiled>> {
    let cache = setting("RINGATTN_CACHE").map_or_else(|| out_dir().join("cache"), PathBuf::from);
    fs::create_dir_all(&cache)?;
    let workers = env::var("NUM_JOBS").map_or(Ok(1), |jobs| jobs.parse())?;
    let queue = Mutex::new(jobs.into_iter().enumerate());
    let results = Mutex::new(Vec::new());
    let claim = || queue.lock().unwrap().next();
    thread::scope(|scope| {
        for _ in 0..workers {
            scope.spawn(|| {
                while let Some((index, job)) = claim() {
                    let result = job.run(&cache, compiler_version);
                    results.lock().unwrap().push((index, result));
                }
            });
        }
    });
    let mut results = results.into_inner().unwrap();
    results.sort_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}

impl Job {
    fn run(mut self, cache: &Path, compiler_version: &str) -> Result<Compiled> {
        let source = self.sources[0].display();
        let stem = self.sources[0].file_stem().unwrap_or_default().display();
        let name = format!("{stem}-{:016x}", self.fingerprint(compiler_version)?);
        let output = cache.join(&name).with_extension(self.extension);
        let log_file = output.with_extension("log");
        if !output.exists() {
            // The output gets its name last, so that no other build sees half of it.
            let partial = cache.join(format!("{name}-{}.{}", std::process::id(), self.extension));
            let finished = self.command.arg("-o").arg(&partial).output();
            let finished = finished.map_err(|error| format!("compiling {source}: {error}"))?;
            let log = [finished.stdout, finished.stderr].concat();
            if !finished.status.success() {
                let log = String::from_utf8_lossy(&log);
                return Err(format!("{source} did not compile:\n{log}").into());
            }
            fs::write(&log_file, log)?;
            fs::rename(partial, &output)?;
        }
        Ok(Compiled { output, log: String::from_utf8_lossy(&fs::read(log_file)?).into_owned() })
    }

    fn fingerprint(&self, compiler_version: &str) -> Result<u64> {
        let mut hasher = DefaultHasher::new();
        compiler_version.hash(&mut hasher);
        self.command.get_args().for_each(|argument| argument.hash(&mut hasher));
        let mut seen = BTreeSet::new();
        let mut unread = self.sources.clone();
        while let Some(path) = unread.pop() {
            if seen.insert(path.canonicalize()?) {
                let text = fs::read_to_string(&path)?;
                text.hash(&mut hasher);
                unread.extend(text.lines().filter_map(|line| included_file(&path, line)));
            }
        }
        Ok(hasher.finish())
    }
}

/// The file that `line` of `source` includes in quotes, from beside it or from `cuda/`.
fn included_file(source: &Path, line: &str) -> Option<PathBuf> {
    let name = line.strip_prefix("#include \"")?.split('"').next()?;
    // The emulator's headers alone have this form, and nvcc never reads them.
    if name.starts_with("emulator/") && source.starts_with("cuda/ptx") {
        return None;
    }
    [source.with_file_name(name), Path::new("cuda").join(name)]
        .into_iter()
        .find(|path| path.exists())
}
