//! Finds columns by their names.

use crate::Parsed;

/// A column of a file or a frame.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Column {
    /// The column's position, from 0.
    Position(usize),
    /// The column's name in the header. Where none has just that name, in any letter case.
    Name(String),
}

/// The columns that a file or a frame has.
#[derive(Default)]
pub struct Header {
    pub(crate) names: Vec<String>,
    /// Whether each holds numbers.
    pub(crate) numeric: Vec<bool>,
}

/// A name, less case, spaces and punctuation.
pub(crate) fn plain(name: &str) -> String {
    name.chars().filter(|letter| letter.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

impl Header {
    pub(crate) fn push(&mut self, name: impl Into<String>, is_numeric: bool) {
        self.names.push(name.into());
        self.numeric.push(is_numeric);
    }

    /// Adds columns that come from the folders' names, unless it has them.
    pub(crate) fn with_partitions(mut self, partitions: &[(String, String)]) -> Self {
        for (name, _) in partitions {
            let is_shadowed = self.names.iter().any(|own| plain(own) == plain(name));
            // Whatever they hold, they are there to divide the rows, and no weights.
            self.push(if is_shadowed { "" } else { name }, false);
        }
        self
    }

    fn only(&self, what: &str, is_it: impl Fn(&str) -> bool) -> Parsed<Option<usize>> {
        let mut found = (0..self.names.len()).filter(|&at| is_it(&self.names[at]));
        match (found.next(), found.next()) {
            (Some(first), Some(second)) => Err(format!(
                "both {:?} and {:?} could be {what}; pick one with columns",
                self.names[first], self.names[second]
            )),
            (only, _) => Ok(only),
        }
    }

    /// The column that has one of the usual names for something.
    pub(crate) fn usual(&self, names: &[&str]) -> Parsed<Option<usize>> {
        self.only(&format!("the {}", names[0]), |name| names.contains(&&*plain(name)))
    }

    pub(crate) fn find(&self, column: &Column) -> Parsed<Option<usize>> {
        let wanted = match column {
            Column::Position(at) => return Ok(Some(*at).filter(|&at| at < self.names.len())),
            Column::Name(name) => name,
        };
        let what = format!("{wanted:?}");
        let loosely = plain(wanted);
        match self.only(&what, |name| name == wanted)? {
            None if !loosely.is_empty() => self.only(&what, |name| plain(name) == loosely),
            found => Ok(found),
        }
    }

    pub(crate) fn get(&self, column: &Column) -> Parsed<usize> {
        self.find(column)?.ok_or_else(|| match column {
            Column::Position(at) => format!("it has no column {at}, only {}", self.names.len()),
            Column::Name(name) if self.names.iter().all(String::is_empty) => {
                format!("it has no header that names the column {name:?}")
            }
            Column::Name(name) => format!("it has no column {name:?}, only {:.400}", self.list()),
        })
    }

    pub(crate) fn list(&self) -> String {
        format!("{:?}", self.names)
    }

    pub(crate) fn show(&self, at: usize) -> String {
        match self.names.get(at).filter(|name| !name.is_empty()) {
            Some(name) => format!("{name:?}"),
            None => format!("column {at}"),
        }
    }

    /// Says what each column was taken for, and which were left out.
    pub(crate) fn describe(&self, roles: &[(String, usize)]) -> String {
        let taken = roles.iter().map(|(role, at)| format!("{role} is {}", self.show(*at)));
        let mut text = Vec::from_iter(taken).join(", ");
        let left = (0..self.names.len()).filter(|&at| roles.iter().all(|role| role.1 != at));
        let left = Vec::from_iter(left.map(|at| self.show(at)));
        if !left.is_empty() {
            text += &format!("; left out: {}", left.join(", "));
        }
        format!("{text:.1000}")
    }
}
