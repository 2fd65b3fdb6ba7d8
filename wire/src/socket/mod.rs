//! The Responses API over WebSocket. A client names the last response and sends only its new items, and the provider
//! holds the rest while the socket is open.

mod client_frame;
mod history;
mod server_frame;

pub use client_frame::{ClientFrame, CreateFrame};
pub use history::{SocketHistory, UnknownHistory};
pub use server_frame::{ServerFrame, error_frame, head_frame, lane_of};

/// Inside pleat, a response's frames travel as one body of this type, so that the HTTP code can read them.
pub const MEDIA_TYPE: &str = "application/x-pleat-frames";
/// This byte ends each frame in such a body. It never occurs in UTF-8.
pub const FRAME_END: u8 = 0xff;
/// The code of the error after which a client sends its whole history.
pub const UNKNOWN_HISTORY: &str = "previous_response_not_found";
