//! A table's settings (the types of `proto/settings.proto`), and which of them are valid.

use shardwell_model::limits::{MAX_ADMIT_AFTER, MAX_DIM, MAX_NAME_BYTES};

#[allow(unreachable_pub, reason = "generated")]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/settings.rs"));
}

pub use generated::sparse_settings::{Init, Optimizer};
pub use generated::{
    Adagrad, Adam, AdamW, Constant, Dtype, Ftrl, Normal, RowwiseAdagrad, Sgd, SparseSettings,
    Uniform,
};

macro_rules! variants {
    ($enum:ident: $($variant:ident)*) => {
        $(impl From<$variant> for $enum {
            fn from(settings: $variant) -> Self {
                Self::$variant(settings)
            }
        })*
    };
}
variants!(Init: Normal Uniform Constant);
variants!(Optimizer: Sgd Adagrad Adam AdamW RowwiseAdagrad Ftrl);

impl SparseSettings {
    /// Rows of `dim` numbers that start from the default [`Normal`], with no optimizer.
    pub fn new(dim: u32) -> Self {
        Self { dim, init: Some(Normal::default().into()), ..Self::default() }
    }

    /// Sets what a row holds before its first write.
    pub fn with_init(self, init: impl Into<Init>) -> Self {
        Self { init: Some(init.into()), ..self }
    }

    /// Sets how a push moves a row.
    pub fn with_optimizer(self, optimizer: impl Into<Optimizer>) -> Self {
        Self { optimizer: Some(optimizer.into()), ..self }
    }

    /// Sets how weights are stored.
    pub fn with_dtype(self, dtype: Dtype) -> Self {
        Self { dtype: dtype.into(), ..self }
    }
}

/// A dtype by its name, in JSON.
mod dtype {
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serializer};

    use super::{Dtype, name_of};

    pub(super) fn serialize<S: Serializer>(dtype: &i32, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(&name_of(Dtype::try_from(*dtype).unwrap_or_default()))
    }

    pub(super) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<i32, D::Error> {
        let name = String::deserialize(from)?;
        let dtype = Dtype::from_str_name(&name.to_uppercase());
        Ok(dtype.ok_or_else(|| D::Error::custom(format!("there is no dtype {name:?}")))?.into())
    }
}

/// The dtype's name, as Python spells it.
pub fn name_of(dtype: Dtype) -> String {
    dtype.as_str_name().to_lowercase()
}

/// The largest weight that a dtype holds.
pub fn largest(dtype: Dtype) -> f32 {
    match dtype {
        Dtype::Float32 => f32::MAX,
        Dtype::Float16 => 65_504.0,
        Dtype::Bfloat16 => f32::from_bits(0x7f7f_0000),
    }
}

/// Whether a push must say how often each id occurred.
pub fn needs_tallies(settings: &SparseSettings) -> bool {
    settings.admit_after > 1 || settings.track_scores
}

/// Names are only ever data, so any text will do that can be shown on one line.
pub fn check_name(name: &str) -> Result<(), String> {
    check_name_of("table", name)
}

/// The same for the name of anything else.
pub fn check_name_of(what: &str, name: &str) -> Result<(), String> {
    if !(1..=MAX_NAME_BYTES).contains(&name.len()) {
        return Err(format!("a {what}'s name has 1 to {MAX_NAME_BYTES} bytes, not {}", name.len()));
    }
    if name.chars().any(char::is_control) {
        return Err(format!("the {what} name {name:?} holds a control character"));
    }
    Ok(())
}

/// Checks all of a table's settings.
pub fn check(settings: &SparseSettings) -> Result<(), String> {
    if !(1..=MAX_DIM).contains(&settings.dim) {
        return Err(format!("dim must be from 1 to {MAX_DIM}, not {}", settings.dim));
    }
    let init = settings.init.ok_or("init is missing")?;
    check_init(&init)?;
    let dtype = Dtype::try_from(settings.dtype).map_err(|_| "the dtype is of no known kind")?;
    let reach = match init {
        Init::Normal(Normal { std, .. }) => 6.0 * std,
        Init::Uniform(Uniform { low, high, .. }) => low.abs().max(high.abs()),
        Init::Constant(Constant { value }) => value.abs(),
    };
    if reach as f32 > largest(dtype) {
        return Err(format!("init {} does not fit in {}", describe(init), name_of(dtype)));
    }
    let SparseSettings { admit_after, max_waiting, ttl, max_rows, .. } = *settings;
    if !(1..=MAX_ADMIT_AFTER).contains(&admit_after) {
        return Err(format!("admit_after must be from 1 to {MAX_ADMIT_AFTER}, not {admit_after}"));
    }
    if max_waiting == 0 || max_rows == Some(0) {
        return Err("max_rows and max_waiting must be at least 1".into());
    }
    if let Some(ttl) = ttl.filter(|ttl| !(ttl.is_finite() && *ttl > 0.0)) {
        return Err(format!("ttl must be a number of seconds above zero, not {ttl}"));
    }
    settings.optimizer.as_ref().map_or(Ok(()), check_optimizer)
}

pub fn check_init(init: &Init) -> Result<(), String> {
    match *init {
        // The farthest draw is six standard deviations out.
        Init::Normal(Normal { std, .. }) => {
            check_rate("std", std).and(finite("6 × std", 6.0 * std))
        }
        Init::Uniform(Uniform { low, high, .. }) => {
            finite("low", low).and(finite("high", high)).and(check_rate("high - low", high - low))
        }
        Init::Constant(Constant { value }) => finite("value", value),
    }
}

pub fn check_optimizer(optimizer: &Optimizer) -> Result<(), String> {
    macro_rules! rates {
        ($settings:ident: $($field:ident)*) => {{
            $(check_rate(stringify!($field), $settings.$field)?;)*
        }};
    }
    match optimizer {
        Optimizer::Sgd(sgd) => {
            rates!(sgd: lr momentum dampening weight_decay);
            if sgd.nesterov && (sgd.momentum == 0.0 || sgd.dampening != 0.0) {
                return Err("nesterov needs a momentum and no dampening".into());
            }
        }
        Optimizer::Adagrad(it) => {
            rates!(it: lr lr_decay weight_decay initial_accumulator_value eps)
        }
        Optimizer::RowwiseAdagrad(it) => {
            rates!(it: lr lr_decay weight_decay initial_accumulator_value eps);
        }
        Optimizer::Adam(adam) => {
            rates!(adam: lr eps weight_decay);
            check_betas([adam.beta1, adam.beta2])?;
        }
        Optimizer::AdamW(adam) => {
            rates!(adam: lr eps weight_decay);
            check_betas([adam.beta1, adam.beta2])?;
        }
        Optimizer::Ftrl(ftrl) => rates!(ftrl: lr l1 l2 beta initial_accumulator_value),
    }
    Ok(())
}

/// Checks a setting that must be finite and not negative.
pub fn check_rate(name: &str, value: f64) -> Result<(), String> {
    finite(name, value)?;
    if value < 0.0 { Err(format!("{name} must not be negative, but is {value}")) } else { Ok(()) }
}

pub fn check_shrink(decay: f32, min_score: f32) -> Result<(), String> {
    if !(0.0..=1.0).contains(&decay) {
        return Err(format!("decay must be from 0 to 1, not {decay}"));
    }
    finite("min_score", min_score.into())
}

fn finite(name: &str, value: f64) -> Result<(), String> {
    if (value as f32).is_finite() {
        return Ok(());
    }
    Err(format!("{name} must be a finite float32, not {value:e}"))
}

fn check_betas(betas: [f64; 2]) -> Result<(), String> {
    if betas.iter().all(|beta| (0.0..1.0).contains(beta)) {
        return Ok(());
    }
    Err(format!("betas must be at least 0 and below 1, not {betas:?}"))
}

pub fn rate_of(optimizer: Optimizer) -> f64 {
    match optimizer {
        Optimizer::Sgd(Sgd { lr, .. })
        | Optimizer::Adagrad(Adagrad { lr, .. })
        | Optimizer::Adam(Adam { lr, .. })
        | Optimizer::AdamW(AdamW { lr, .. })
        | Optimizer::RowwiseAdagrad(RowwiseAdagrad { lr, .. })
        | Optimizer::Ftrl(Ftrl { lr, .. }) => lr,
    }
}

/// The optimizer's name, as Python spells it.
pub fn kind_of(optimizer: Option<&Optimizer>) -> &'static str {
    match optimizer {
        None => "none",
        Some(Optimizer::Sgd(_)) => "SGD",
        Some(Optimizer::Adagrad(_)) => "Adagrad",
        Some(Optimizer::Adam(_)) => "Adam",
        Some(Optimizer::AdamW(_)) => "AdamW",
        Some(Optimizer::RowwiseAdagrad(_)) => "RowwiseAdagrad",
        Some(Optimizer::Ftrl(_)) => "Ftrl",
    }
}

/// The settings that give each row more state when they are on, and whether they are.
fn state_switches(optimizer: Option<&Optimizer>) -> Vec<(&'static str, bool)> {
    match optimizer {
        Some(Optimizer::Sgd(sgd)) => {
            vec![("momentum", sgd.momentum != 0.0), ("dampening", sgd.dampening != 0.0)]
        }
        Some(
            Optimizer::Adagrad(Adagrad { lr_decay, .. })
            | Optimizer::RowwiseAdagrad(RowwiseAdagrad { lr_decay, .. }),
        ) => vec![("lr_decay", *lr_decay != 0.0)],
        Some(Optimizer::Adam(Adam { amsgrad, .. }) | Optimizer::AdamW(AdamW { amsgrad, .. })) => {
            vec![("amsgrad", *amsgrad)]
        }
        Some(Optimizer::Ftrl(_)) | None => vec![],
    }
}

/// Checks that rows made under `old` can go on under `new`.
pub fn check_change(old: &SparseSettings, new: &SparseSettings) -> Result<(), String> {
    if old.dim != new.dim {
        return Err(format!("dim {}, not {}", old.dim, new.dim));
    }
    if old.dtype != new.dtype {
        return Err(format!("dtype {}, not {}", name_of(old.dtype()), name_of(new.dtype())));
    }
    if let (Some(old), Some(new)) = (old.init, new.init)
        && old != new
    {
        return Err(format!("init {}, not {}", describe(old), describe(new)));
    }
    let old = old.optimizer.as_ref();
    let new = new.optimizer.as_ref();
    if kind_of(old) != kind_of(new) {
        return Err(format!("optimizer {}, not {}", kind_of(old), kind_of(new)));
    }
    match state_switches(old).into_iter().zip(state_switches(new)).find(|(old, new)| old != new) {
        Some(((name, on), _)) => Err(format!(
            "its optimizer's {name} {}, and that decides what its rows store",
            if on { "on" } else { "off" }
        )),
        None => Ok(()),
    }
}

/// The settings with `optimizer`, if that can step the rows that were made under them.
pub fn tuned(
    settings: &SparseSettings,
    optimizer: Option<Optimizer>,
) -> Result<SparseSettings, String> {
    let tuned = SparseSettings { optimizer, ..*settings };
    optimizer.as_ref().map_or(Ok(()), check_optimizer)?;
    check_change(settings, &tuned).map(|()| tuned)
}

/// The settings that opening a table can leave as they are, by their names in JSON.
pub const KEEPABLE: [&str; 9] = [
    "init",
    "optimizer",
    "dtype",
    "admit_after",
    "max_waiting",
    "ttl",
    "max_rows",
    "drop_when_full",
    "resident",
];

/// `new`, but with the settings of `old` that `kept` names, and with those that always stay.
pub fn keeping(old: &SparseSettings, new: &SparseSettings, kept: &[String]) -> SparseSettings {
    let of = |name: &str| if kept.iter().any(|it| it == name) { old } else { new };
    SparseSettings {
        dim: new.dim,
        init: of("init").init,
        optimizer: of("optimizer").optimizer,
        dtype: of("dtype").dtype,
        admit_after: of("admit_after").admit_after,
        max_waiting: of("max_waiting").max_waiting,
        ttl: of("ttl").ttl,
        max_rows: of("max_rows").max_rows,
        drop_when_full: of("drop_when_full").drop_when_full,
        resident: of("resident").resident,
        // Counts that took a whole run to gather must not be lost to a script that only reads.
        track_scores: new.track_scores || old.track_scores,
        init_key: old.init_key,
    }
}

fn describe(init: Init) -> String {
    match init {
        Init::Normal(Normal { std, seed }) => format!("Normal(std={std}, seed={seed})"),
        Init::Uniform(Uniform { low, high, seed }) => {
            format!("Uniform(low={low}, high={high}, seed={seed})")
        }
        Init::Constant(Constant { value }) => format!("Constant({value})"),
    }
}
