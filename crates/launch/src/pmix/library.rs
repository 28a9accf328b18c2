//! The library's types and entry points. Its helpers for filling the types differ between
//! versions, but their layouts do not.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int};
use std::marker::PhantomData;

use libloading::os::unix::{Library as Handle, RTLD_GLOBAL, RTLD_NOW};

use crate::error::LaunchError;

const OLDEST: (u32, u32) = (3, 2);
const NEWEST_MAJOR: u32 = 6;

pub(super) type Status = c_int;
pub(super) const SUCCESS: Status = 0;
/// Success, and no callback will follow.
pub(super) const OPERATION_SUCCEEDED: Status = -157;
pub(super) const RANK_WILDCARD: u32 = u32::MAX - 1;
pub(super) const STRING: u16 = 3;
pub(super) const UINT32: u16 = 14;

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Proc {
    pub(super) namespace: [u8; 256],
    pub(super) rank: u32,
}

#[repr(C)]
pub(super) struct Value<'a> {
    pub(super) kind: u16,
    /// A union. On a little-endian machine each member starts in the first word.
    pub(super) data: [usize; 3],
    text: PhantomData<&'a CStr>,
}

#[repr(C)]
pub(super) struct Info<'a> {
    key: [u8; 512],
    flags: u32,
    value: Value<'a>,
}

/// The text in a fixed array, with at least one zero at its end.
pub(super) fn padded<const N: usize>(text: &str) -> [u8; N] {
    std::array::from_fn(|at| text.as_bytes().get(at).copied().filter(|_| at + 1 < N).unwrap_or(0))
}

pub(super) fn c_string(text: impl Into<Vec<u8>>) -> CString {
    CString::new(text).unwrap_or_default()
}

impl<'a> Value<'a> {
    pub(super) fn text(text: &'a CStr) -> Self {
        Self { kind: STRING, data: [text.as_ptr().expose_provenance(), 0, 0], text: PhantomData }
    }

    pub(super) fn number(number: u32) -> Self {
        Self { kind: UINT32, data: [number as usize, 0, 0], text: PhantomData }
    }

    pub(super) fn named(self, key: &str) -> Info<'a> {
        Info { key: padded(key), flags: 0, value: self }
    }
}

/// The library is never closed, since its threads may outlive any call.
#[derive(Clone, Copy)]
pub(super) struct Library(&'static Handle);

impl Library {
    pub(super) fn open() -> Result<Self, LaunchError> {
        let name = std::env::var_os("SHARDWELL_PMIX_LIB").filter(|name| !name.is_empty());
        let name = name.unwrap_or_else(|| "libpmix.so.2".into());
        let unusable = |why: String| {
            LaunchError::Failed(format!(
                "cannot use {name:?}: {why}. Install PMIx {}.{} to {NEWEST_MAJOR} (Debian: libpmix2, \
                 Red Hat and conda: pmix or libpmix), or name its file in SHARDWELL_PMIX_LIB",
                OLDEST.0, OLDEST.1
            ))
        };
        // SAFETY: the user vouches for the file. Its plug-ins look for its symbols, hence global.
        let handle = unsafe { Handle::open(Some(&*name), RTLD_NOW | RTLD_GLOBAL) };
        let handle = handle.map_err(|error| {
            unusable(
                std::error::Error::source(&error).map_or(error.to_string(), |it| it.to_string()),
            )
        })?;
        let library = Self(Box::leak(Box::new(handle)));
        // SAFETY: this signature is the same in every version, and the text is static.
        let version = unsafe {
            let version: unsafe extern "C" fn() -> *const c_char =
                library.function("PMIx_Get_version").map_err(|why| unusable(why.to_string()))?;
            text_at(version())
        };
        let mut numbers = version.split(|it: char| !it.is_ascii_digit()).flat_map(str::parse);
        match numbers.next().zip(numbers.next()) {
            Some(found) if found >= OLDEST && found.0 <= NEWEST_MAJOR => Ok(library),
            _ => Err(unusable(format!("its version is {version:?}"))),
        }
    }

    /// # Safety
    /// `F` must be the function's type.
    pub(super) unsafe fn function<F: Copy>(self, name: &str) -> Result<F, LaunchError> {
        // SAFETY: the caller knows the type, and the library stays loaded.
        let symbol = unsafe { self.0.get::<F>(name) };
        symbol.map(|it| *it).map_err(|_| LaunchError::Failed(format!("the library has no {name}")))
    }

    pub(super) fn check(self, name: &str, status: Status) -> Result<(), LaunchError> {
        if status == SUCCESS || status == OPERATION_SUCCEEDED {
            return Ok(());
        }
        // SAFETY: that is its signature, and the text is static.
        let why = unsafe {
            let describe: unsafe extern "C" fn(Status) -> *const c_char =
                self.function("PMIx_Error_string")?;
            text_at(describe(status))
        };
        Err(LaunchError::Failed(format!("{name} failed: {why} ({status})")))
    }
}

/// Calls a function that returns a status, each argument with its C type. It is unsafe.
macro_rules! call {
    ($library:expr, $name:ident($($argument:expr => $kind:ty),*)) => {
        $library
            .function::<unsafe extern "C" fn($($kind),*) -> $crate::pmix::library::Status>(stringify!($name))
            .and_then(|function| $library.check(stringify!($name), function($($argument),*)))
    };
}
pub(super) use call;

/// # Safety
/// `text` must be null, or end in a zero.
pub(super) unsafe fn text_at(text: *const c_char) -> String {
    if text.is_null() {
        String::new()
    } else {
        // SAFETY: the caller's promise.
        unsafe { CStr::from_ptr(text) }.to_string_lossy().into()
    }
}

#[cfg(target_pointer_width = "64")]
const _: () = {
    assert!(size_of::<Proc>() == 260 && size_of::<Value>() == 32 && size_of::<Info>() == 552);
    assert!(std::mem::offset_of!(Value, data) == 8 && std::mem::offset_of!(Info, value) == 520);
};
