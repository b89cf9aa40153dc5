//! Catches the panics that decoding libraries raise on some corrupt files, so that such a file is
//! skipped and the run continues.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

thread_local!(static IS_DECODING: Cell<bool> = const { Cell::new(false) });

/// Returns the result of `decode`, or `None` if `decode` panics.
pub fn catch_decoder_panic<T>(decode: impl FnOnce() -> T) -> Option<T> {
    let was_decoding = IS_DECODING.replace(true);
    let result = panic::catch_unwind(AssertUnwindSafe(decode)).ok();
    IS_DECODING.set(was_decoding);
    result
}

/// Installs a process-wide panic hook that prints nothing for the caught panics of decoders, and
/// passes all other panics to the previous hook. Repeated calls have no effect.
///
/// The hook belongs to the application, so the library never calls this function.
pub fn silence_decoder_panics() {
    static INSTALLATION: Once = Once::new();
    INSTALLATION.call_once(|| {
        let previous_hook = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            if !IS_DECODING.get() {
                previous_hook(info);
            }
        }));
    });
}
