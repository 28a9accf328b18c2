//! `shardwell checkpoint`.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use chrono::{DateTime, SecondsFormat};
use shardwell_checkpoint::paddle::{self, Layout, Rule};
use shardwell_checkpoint::{
    Access, Bar, Chain, Exported, Manifest, Storage, export, export_all, find, numbers,
};
use shardwell_model::Error;

use crate::arguments::{self, Checkpoint, ImportPaddle};
use crate::failure::Failure;
use crate::layout::{columns, size};
use crate::print;

pub(crate) fn checkpoint(command: Checkpoint) -> Result<(), Failure> {
    let open = |url: &str| Storage::open(url, &Access::Anywhere, Arc::default());
    match command {
        Checkpoint::List { url } => list(&open(&url)?),
        Checkpoint::Verify { url, number } => verify(&open(&url)?, number),
        Checkpoint::Export { url, table, out, dtype, number } => {
            let storage = open(&url)?;
            let chain = Chain::open(&storage, find(&storage, number)?)?;
            let work = || match &table {
                Some(table) => export(&storage, &chain, table, &out, dtype).map(|it| vec![it]),
                None => export_all(&storage, &chain, &out, dtype),
            };
            let number = chain.head().stamp.number;
            for Exported { path, rows, format } in with_bar("exporting", &storage, work)? {
                let note = if format == dtype { "" } else { ", in float32 since it is dense" };
                let path = path.display();
                print(&format!("wrote {rows} rows of checkpoint {number} to {path}{note}"))?;
            }
            Ok(())
        }
        Checkpoint::ImportPaddle(import) => {
            let storage = open(&import.url)?;
            let layout = layout(&import)?;
            let work = || paddle::import(&import.table_dir, &layout, &import.table, &storage);
            let made = with_bar("importing", &storage, work)?.summary();
            print(&format!(
                "wrote {} rows as checkpoint {} in {}",
                made.rows,
                made.number,
                storage.location()
            ))
        }
    }
}

fn with_bar<T: Send>(what: &'static str, storage: &Storage, work: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| {
        let mut bar = Bar::new(what);
        let working = scope.spawn(work);
        while !working.is_finished() {
            let (done, total) = storage.meter().bytes();
            bar.show(done, total);
            std::thread::sleep(Duration::from_millis(10));
        }
        working.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

fn fail_if_any(errors: impl IntoIterator<Item = Error>) -> Result<(), Failure> {
    let mut seen = HashSet::new();
    let lines: Vec<_> =
        errors.into_iter().map(|it| it.message).filter(|it| seen.insert(it.clone())).collect();
    if lines.is_empty() { Ok(()) } else { Err(Failure::new(lines.join("\n"))) }
}

fn list(storage: &Storage) -> Result<(), Failure> {
    let read: Vec<_> =
        numbers(storage)?.into_iter().map(|it| Manifest::read(storage, it)).collect();
    let rows = read.iter().flatten().map(|manifest| {
        let it = manifest.summary();
        let saved = DateTime::from_timestamp_micros(manifest.created as i64);
        [
            it.number.to_string(),
            saved.unwrap_or_default().to_rfc3339_opts(SecondsFormat::Secs, true),
            it.parent.map_or("full".into(), |parent| format!("on {parent}")),
            if it.exact { "yes" } else { "no" }.into(),
            it.rows.to_string(),
            size(it.bytes),
            it.tables.join(", "),
        ]
    });
    print(&columns(["NUMBER", "SAVED", "KIND", "EXACT", "ROWS", "SIZE", "TABLES"], rows))?;
    fail_if_any(read.into_iter().filter_map(Result::err))
}

fn verify(storage: &Storage, number: Option<u64>) -> Result<(), Failure> {
    let chain = |number| Chain::open(storage, find(storage, number)?);
    let numbers = match (number, numbers(storage)?) {
        (None, all) if !all.is_empty() => all,
        _ => chain(number)?.manifests().iter().rev().map(|it| it.stamp.number).collect(),
    };
    let read: Vec<_> = numbers.iter().map(|&number| Manifest::read(storage, number)).collect();
    let sizes = read.iter().flatten().map(Manifest::summary).map(|it| it.bytes - it.extra_bytes);
    sizes.for_each(|bytes| storage.meter().expect(bytes));
    let verdicts = with_bar("verifying", storage, || {
        let mut verdicts = BTreeMap::<u64, Result<(), Error>>::new();
        for (&number, manifest) in numbers.iter().zip(read) {
            let verdict = manifest.and_then(|manifest| {
                shardwell_checkpoint::verify(storage, &manifest)?;
                let Some(parent) = manifest.parent else { return Ok(()) };
                manifest.read_parent(storage)?;
                verdicts.get(&parent.number).cloned().unwrap_or(Ok(()))
            });
            verdicts.insert(number, verdict);
        }
        verdicts
    });
    for (number, verdict) in &verdicts {
        print(&format!(
            "checkpoint {number} {}",
            if verdict.is_ok() { "is whole" } else { "cannot be restored" }
        ))?;
    }
    fail_if_any(verdicts.into_values().filter_map(Result::err))
}

fn layout(import: &ImportPaddle) -> Result<Layout, Failure> {
    let (rule, adagrad, adam) = match import.rule {
        arguments::Rule::Sgd => (Rule::Sgd, false, false),
        arguments::Rule::Adagrad => (Rule::Adagrad, true, false),
        arguments::Rule::StdAdagrad => (Rule::StdAdagrad, true, false),
        arguments::Rule::Adam => (Rule::Adam, false, true),
        arguments::Rule::SharedAdam => (Rule::SharedAdam, false, true),
    };
    if import.initial_g2sum.is_some() && !adagrad || import.betas.is_some() && !adam {
        return Err(Failure::wrong_call(
            "--initial-g2sum is only for Adagrad, and --betas only for Adam",
        ));
    }
    let mut layout = Layout::new(import.dim, rule);
    layout.lr = import.lr.unwrap_or(layout.lr);
    layout.initial_g2sum = import.initial_g2sum.unwrap_or(layout.initial_g2sum);
    layout.betas = import.betas.as_ref().map_or(layout.betas, |betas| [betas[0], betas[1]]);
    Ok(layout)
}
