//! Files of call ids that outlive a killed process, and their comparison.

use std::{
    collections::HashSet,
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
};

use crate::{Options, Outcome, report};

/// Marks a client's entry for a call that was reported as not run. Its others succeeded.
pub(crate) const NOT_RUN: u64 = 1 << 63;

/// An entry has eight bytes, so it never spans two pages and SIGKILL cannot cut it in half.
pub(crate) struct Journal(File);

impl Journal {
    pub(crate) fn open(path: &Path) -> Outcome<Self> {
        Ok(Self(File::options().create(true).append(true).open(path)?))
    }

    pub(crate) fn append(&self, entry: u64) {
        let written = (&self.0).write_all(&entry.to_le_bytes());
        written.expect("the journal has room");
    }
}

fn read(path: PathBuf) -> Outcome<Vec<u64>> {
    let bytes = fs::read(&path).map_err(|error| format!("{}: {error}", path.display()))?;
    match bytes.as_chunks() {
        (entries, []) => Ok(entries.iter().copied().map(u64::from_le_bytes).collect()),
        _ => Err(format!("{} ends inside an entry", path.display()).into()),
    }
}

pub(crate) fn audit(mut options: Options) -> Outcome {
    let runs = read(options.required("--runs")?)?;
    let verdicts = read(options.required("--verdicts")?)?;
    options.finish()?;

    let mut ran = HashSet::new();
    if let Some(id) = runs.into_iter().find(|id| !ran.insert(*id)) {
        return Err(format!("call {id} ran twice").into());
    }
    let mut not_run = 0;
    for verdict in &verdicts {
        let id = verdict & !NOT_RUN;
        match (verdict & NOT_RUN != 0, ran.contains(&id)) {
            (true, true) => return Err(format!("call {id} ran, but was told otherwise").into()),
            (false, false) => return Err(format!("call {id} succeeded without running").into()),
            (true, false) => not_run += 1,
            (false, true) => {}
        }
    }
    report::print([
        ("ran", ran.len()),
        ("succeeded", verdicts.len() - not_run),
        ("not_run", not_run),
    ]);
    Ok(())
}
