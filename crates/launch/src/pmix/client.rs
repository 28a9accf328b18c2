//! This process as one of a launcher's tasks.
//!
//! There is no fence, in which one missing rank would leave the others waiting in silence. Rank 0
//! publishes a text, and the others fetch that directly.
#![allow(unsafe_code)]

use std::ffi::c_char;
use std::ptr::{null, null_mut, with_exposed_provenance};

use super::library::{
    Info, Library, Proc, RANK_WILDCARD, STRING, UINT32, Value, c_string, call, text_at,
};
use crate::error::LaunchError;

const KEY: &std::ffi::CStr = c"shardwell.leader";
const GLOBAL_SCOPE: u8 = 3;

#[derive(Clone, Copy)]
pub(crate) struct Client {
    library: Library,
    own: Proc,
}

impl Client {
    pub(crate) fn start() -> Result<Self, LaunchError> {
        let library = Library::open()?;
        let mut own = Proc { namespace: [0; 256], rank: 0 };
        // SAFETY: the types are those of pmix.h, and `own` outlives the call.
        unsafe {
            call!(library, PMIx_Init(&mut own => *mut Proc, null() => *const Info, 0 => usize))
        }?;
        Ok(Self { library, own })
    }

    pub(crate) fn rank(&self) -> u32 {
        self.own.rank
    }

    pub(crate) fn size(&self) -> Result<u32, LaunchError> {
        Ok(self.get(RANK_WILDCARD, c"pmix.job.size", UINT32)? as u32)
    }

    pub(crate) fn publish(&self, text: &str) -> Result<(), LaunchError> {
        let text = c_string(text);
        let value = Value::text(&text);
        // SAFETY: the types are those of pmix.h, and the library copies the value.
        unsafe {
            call!(self.library, PMIx_Put(GLOBAL_SCOPE => u8, KEY.as_ptr() => *const c_char, &value => *const Value))?;
            call!(self.library, PMIx_Commit())
        }
    }

    /// What rank 0 has published. Until it has, this may fail or wait without end.
    pub(crate) fn fetch(&self) -> Result<String, LaunchError> {
        let text = with_exposed_provenance(self.get(0, KEY, STRING)?);
        // SAFETY: the value is of the kind whose first word is a C string.
        Ok(unsafe { text_at(text) })
    }

    /// Until this, a launcher takes the death of this process for the end of all.
    pub(crate) fn finish(self) {
        // SAFETY: the types are those of pmix.h.
        let _ = unsafe { call!(self.library, PMIx_Finalize(null() => *const Info, 0 => usize)) };
    }

    /// The value's first word. Its few bytes are never freed.
    fn get(&self, rank: u32, key: &std::ffi::CStr, kind: u16) -> Result<usize, LaunchError> {
        let of = Proc { rank, ..self.own };
        let mut value = null_mut::<Value>();
        // SAFETY: the types are those of pmix.h, and a success leaves a value behind the pointer.
        let value = unsafe {
            call!(self.library, PMIx_Get(
                &of => *const Proc,
                key.as_ptr() => *const c_char,
                null() => *const Info,
                0 => usize,
                &mut value => *mut *mut Value
            ))?;
            value.as_ref()
        };
        let word = value.filter(|value| value.kind == kind).map(|value| value.data[0]);
        word.ok_or_else(|| LaunchError::Failed(format!("PMIx has another kind of {key:?}")))
    }
}
