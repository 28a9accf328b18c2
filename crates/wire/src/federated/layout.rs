//! Where a model's numbers lie, and what they may be.

use std::ops::{Range, RangeInclusive};

use super::tensor::Role;
use super::{EXACT, Settings, Tensor};

/// The greatest float64 of a model. Sums of the squares of such numbers stay finite.
pub const MOST_DOUBLE: f64 = 1e100;
/// What PyTorch, Keras and Flax call the buffers that must not be negative.
const VARIANCES: [&str; 5] = ["running_var", "moving_variance", "moving_var", "variance", "var"];

/// The shared numbers are counted in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Section {
    /// They are held as float64, whatever their type.
    Buffers,
    /// Weights of float64.
    Doubles,
    /// Weights of float32.
    Singles,
}

/// How many numbers each section has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Layout {
    pub buffers: usize,
    pub doubles: usize,
    pub singles: usize,
}

impl Layout {
    /// The numbers that are held as float64.
    pub fn wide(self) -> usize {
        self.buffers + self.doubles
    }

    pub fn weights(self) -> usize {
        self.doubles + self.singles
    }

    pub fn numbers(self) -> usize {
        self.wide() + self.singles
    }

    /// In float32's size.
    pub fn words(self) -> usize {
        2 * self.wide() + self.singles
    }

    pub fn sections(self) -> [(Section, Range<usize>); 3] {
        [
            (Section::Buffers, 0..self.buffers),
            (Section::Doubles, self.buffers..self.wide()),
            (Section::Singles, self.wide()..self.numbers()),
        ]
    }

    /// The wide numbers, and the singles.
    pub fn split(self, words: &[f32]) -> (&[f64], &[f32]) {
        let (wide, rest) = words.split_at(2 * self.wide());
        // Empty words need not be aligned.
        let wide = if wide.is_empty() { &[] } else { bytemuck::cast_slice(wide) };
        (wide, &rest[..self.singles])
    }

    /// The same, and then what follows the model.
    pub fn split_mut(self, words: &mut [f32]) -> (&mut [f64], &mut [f32], &mut [f32]) {
        let (wide, rest) = words.split_at_mut(2 * self.wide());
        let (singles, rest) = rest.split_at_mut(self.singles);
        (bytemuck::cast_slice_mut(wide), singles, rest)
    }
}

impl Tensor {
    pub fn size(&self) -> usize {
        self.shape.iter().fold(1, |size: usize, &axis| size.saturating_mul(axis as usize))
    }

    pub fn is_whole(&self) -> bool {
        !self.dtype.starts_with("float")
    }

    /// None for a fixed tensor.
    pub fn section(&self) -> Option<Section> {
        (self.role() == Role::Shared).then_some(match &*self.dtype {
            _ if self.is_buffer => Section::Buffers,
            "float64" => Section::Doubles,
            _ => Section::Singles,
        })
    }

    pub fn is_variance(&self) -> bool {
        let last = self.name.rsplit(['.', '/']).next().unwrap_or_default();
        self.is_buffer && VARIANCES.contains(&last)
    }

    /// In its own type.
    pub fn bytes(&self) -> usize {
        let bits = self.dtype.trim_start_matches(char::is_alphabetic).parse().unwrap_or(8usize);
        self.size().saturating_mul(bits / 8)
    }

    /// What its dtype holds, if that is one.
    pub fn bounds(&self) -> Option<RangeInclusive<f64>> {
        let (kind, bits) = match &self.dtype[..] {
            "float32" => return Some(f32::MIN.into()..=f32::MAX.into()),
            "float64" => return Some(-MOST_DOUBLE..=MOST_DOUBLE),
            "bool" => return Some(0.0..=1.0),
            name => name.split_once("int")?,
        };
        let bits = [8, 16, 32, 64].into_iter().find(|it| it.to_string() == bits)?;
        let span = 2f64.powi(bits);
        let exact = EXACT as f64 - 1.0;
        match kind {
            "" => Some((-span / 2.0).max(-exact)..=(span / 2.0 - 1.0).min(exact)),
            "u" => Some(0.0..=(span - 1.0).min(exact)),
            _ => None,
        }
    }

    /// Names the first value that it cannot hold.
    pub fn check_values(&self, values: impl IntoIterator<Item = f64>) -> Result<(), String> {
        let bounds = self.bounds().expect("the settings were checked");
        let what = match values.into_iter().find(|value| !bounds.contains(value)) {
            None => return Ok(()),
            Some(value) if value.is_nan() => "a NaN".into(),
            Some(value) if value.is_infinite() => "an infinity".into(),
            Some(value) => format!("{value:e}, outside {:e} to {:e}", bounds.start(), bounds.end()),
        };
        Err(format!("{:?} holds {what}", self.name))
    }
}

impl Settings {
    pub fn layout(&self) -> Layout {
        let mut sizes = [0usize; 3];
        for tensor in &self.tensors {
            if let Some(section) = tensor.section() {
                sizes[section as usize] = sizes[section as usize].saturating_add(tensor.size());
            }
        }
        let [buffers, doubles, singles] = sizes;
        Layout { buffers, doubles, singles }
    }

    /// Each tensor with its place: among the shared numbers, or among the fixed tensors' bytes.
    pub fn places(&self) -> impl Iterator<Item = (&Tensor, Range<usize>)> {
        let mut starts = self.layout().sections().map(|(_, numbers)| numbers.start);
        let mut fixed = 0;
        self.tensors.iter().map(move |tensor| {
            let (next, size, padded) = match tensor.section() {
                Some(section) => (&mut starts[section as usize], tensor.size(), tensor.size()),
                None => (&mut fixed, tensor.bytes(), tensor.bytes().next_multiple_of(8)),
            };
            *next += padded;
            (tensor, *next - padded..*next - padded + size)
        })
    }

    /// The shared tensors with their places, in the order of those.
    pub fn shared(&self) -> Vec<(&Tensor, Range<usize>)> {
        let mut shared = Vec::from_iter(self.places().filter(|(it, _)| it.section().is_some()));
        shared.sort_by_key(|(tensor, _)| tensor.section());
        shared
    }

    pub fn fixed_bytes(&self) -> usize {
        let fixed = self.tensors.iter().filter(|tensor| tensor.section().is_none());
        fixed.map(|tensor| tensor.bytes().next_multiple_of(8)).sum()
    }
}
