//! An owned cuDNN backend descriptor. Input attributes are set before it is finalized, and output
//! attributes are read afterwards.

use std::ptr::null_mut;

use cudarc::cudnn::sys::cudnnBackendAttributeType_t::{self as Type, *};
use cudarc::cudnn::sys::{
    self, cudnnBackendAttributeName_t as Name, cudnnBackendDescriptorType_t as Kind,
};

use super::{Result, call};

#[repr(transparent)]
pub struct Descriptor(pub sys::cudnnBackendDescriptor_t);

impl Descriptor {
    pub fn new(kind: Kind) -> Result<Self> {
        let mut raw = null_mut();
        // SAFETY: the call writes only `raw`.
        unsafe { call!(cudnnBackendCreateDescriptor(kind, &mut raw)) }.map(|()| Self(raw))
    }

    pub fn set<T>(self, name: Name, value_type: Type, values: &[T]) -> Result<Self> {
        let count = values.len() as i64;
        let values = values.as_ptr().cast();
        // SAFETY: every caller, all in `cudnn.rs`, passes a `T` with the layout of `value_type`.
        unsafe { call!(cudnnBackendSetAttribute(self.0, name, value_type, count, values)) }
            .map(|()| self)
    }

    pub fn set_integers(self, name: Name, values: &[i64]) -> Result<Self> {
        self.set(name, CUDNN_TYPE_INT64, values)
    }

    pub fn set_child(self, name: Name, child: &Self) -> Result<Self> {
        self.set(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, &[child.0])
    }

    pub fn finalize(self) -> Result<Self> {
        // SAFETY: the handle is valid.
        unsafe { call!(cudnnBackendFinalize(self.0)) }.map(|()| self)
    }

    /// Reads attribute `name` into the start of `values`, and returns the number of values.
    pub fn get<T>(&self, name: Name, value_type: Type, values: &mut [T]) -> Result<usize> {
        let capacity = values.len() as i64;
        let values = values.as_mut_ptr().cast();
        let mut count = 0;
        // SAFETY: as in `set`, and the call writes at most `capacity` values.
        unsafe {
            call!(cudnnBackendGetAttribute(self.0, name, value_type, capacity, &mut count, values))
        }?;
        Ok(count as usize)
    }

    /// Reads up to `max_count` descriptors of `kind` from attribute `name`. cuDNN fills descriptors
    /// that the caller has created.
    pub fn get_children(&self, name: Name, kind: Kind, max_count: usize) -> Result<Vec<Self>> {
        let mut children = (0..max_count).map(|_| Self::new(kind)).collect::<Result<Vec<_>>>()?;
        let count = self.get(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, &mut children)?;
        children.truncate(count);
        Ok(children)
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: `self` owns the handle, which is not used again.
        unsafe { sys::cudnnBackendDestroyDescriptor(self.0) };
    }
}
