//! The answers that go on: events, and consoles. A slow listener loses output, and holds nobody up.

use std::io::ErrorKind;
use std::time::Duration;

use axum::Extension;
use axum::body::Bytes;
use axum::extract::State;
use axum::extract::ws::rejection::WebSocketUpgradeRejection;
use axum::extract::ws::{CloseFrame, Message, WebSocket, WebSocketUpgrade, close_code};
use axum::http::StatusCode;
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use bellows_api::Event;
use futures_util::{StreamExt, stream};
use serde_json::json;
use tokio::sync::broadcast::Receiver;
use tokio::sync::broadcast::error::RecvError;
use tokio::time::timeout;

use super::app::App;
use super::extract::Named;
use super::problem::Problem;
use super::server::{Closing, Connection};
use crate::serial::Serial;

const MAX_MESSAGE_BYTES: usize = 1 << 20;
/// How soon to offer input again to a guest that took none.
const TYPING_RETRY: Duration = Duration::from_millis(10);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

/// Server-sent events from now on.
///
/// Each one's data is an `Event`, or `{"event": "lagged", "missed": N}` after falling behind.
#[utoipa::path(get, path = "/v1/events", tag = "host", responses(
    (status = 200, description = "A stream that ends when the daemon does", content_type = "text/event-stream"),
))]
pub async fn watch_events(State(app): State<App>) -> Response {
    let events = stream::unfold(app.daemon.subscribe(), async |mut events| {
        let data = next_event(&mut events).await?;
        let name = data["event"].as_str().unwrap_or_default();
        Some((sse::Event::default().event(name).json_data(&data), events))
    });
    // Some clients and proxies show nothing until the body begins.
    let opening = stream::iter([Ok(sse::Event::default().comment("listening"))]);
    Sse::new(opening.chain(events).take_until(app.closing.wait()))
        .keep_alive(KeepAlive::new())
        .into_response()
}

async fn next_event(events: &mut Receiver<Event>) -> Option<serde_json::Value> {
    match events.recv().await {
        Ok(event) => Some(json!(event)),
        Err(RecvError::Lagged(missed)) => Some(json!({"event": "lagged", "missed": missed})),
        Err(RecvError::Closed) => None,
    }
}

/// A VM's serial console, as a WebSocket.
///
/// Frames are binary both ways. The scrollback comes first, and it closes when the VMM ends.
#[utoipa::path(get, path = "/v1/vms/{name}/console", tag = "vms", params(("name" = String, Path)), responses(
    (status = 101, description = "The console is attached"),
    (status = 409),
))]
pub async fn attach_console(
    State(app): State<App>,
    Extension(connection): Extension<Connection>,
    Named(name): Named,
    upgrade: Result<WebSocketUpgrade, WebSocketUpgradeRejection>,
) -> Result<Response, Problem> {
    let serial = app.daemon.serial(&name)?;
    let upgrade = upgrade.map_err(|rejection| {
        let detail = format!("the console is a WebSocket: {rejection}");
        Problem::new(StatusCode::BAD_REQUEST, detail)
    })?;
    let upgrade = upgrade
        .max_message_size(MAX_MESSAGE_BYTES)
        .max_frame_size(MAX_MESSAGE_BYTES);
    Ok(upgrade.on_upgrade(async move |mut socket| {
        let _connection = connection;
        if let Ok(farewell) = relay(&mut socket, &serial, app.closing).await {
            let close = async {
                let _ = socket.send(Message::Close(farewell)).await;
                // Leaving input unread would reset the connection, and lose the last output.
                while let Some(Ok(_)) = socket.recv().await {}
            };
            let _ = timeout(CLOSE_TIMEOUT, close).await;
        }
    }))
}

/// Returns what to close with.
async fn relay(
    socket: &mut WebSocket,
    serial: &Serial,
    closing: Closing,
) -> Result<Option<CloseFrame>, axum::Error> {
    let farewell = |code, reason: &str| {
        let reason = reason.into();
        Ok(Some(CloseFrame { code, reason }))
    };
    let (scrollback, mut output) = serial.listen();
    if !scrollback.is_empty() {
        socket.send(Message::binary(scrollback)).await?;
    }
    let mut typed = Bytes::new();
    let mut retry = tokio::time::interval(TYPING_RETRY);
    retry.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            chunk = output.recv() => match chunk {
                Ok(chunk) => socket.send(Message::binary(Bytes::from_owner(chunk))).await?,
                Err(RecvError::Lagged(_)) => {}
                Err(RecvError::Closed) => return farewell(close_code::NORMAL, "the VM has ended"),
            },
            // No more is read until the guest has taken what came before, so none is lost.
            message = socket.recv(), if typed.is_empty() => match message.transpose()? {
                Some(message @ (Message::Binary(_) | Message::Text(_))) => typed = message.into_data(),
                Some(Message::Ping(_) | Message::Pong(_)) => {}
                Some(Message::Close(_)) | None => return Ok(None),
            },
            _ = retry.tick(), if !typed.is_empty() => {}
            () = closing.clone().wait() => return farewell(close_code::AWAY, "the daemon is stopping"),
        }
        if !typed.is_empty() {
            typed = match serial.type_in(&typed) {
                Ok(taken) => typed.slice(taken..),
                Err(error) if error.kind() == ErrorKind::WouldBlock => typed,
                // The VMM has gone, which the output is about to show.
                Err(_) => Bytes::new(),
            };
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_lagging_listener_is_told_how_much_it_missed() {
        let (sender, mut events) = tokio::sync::broadcast::channel(1);
        for vm in ["a", "b", "c"] {
            sender.send(Event::VmDeleted { vm: vm.into() }).unwrap();
        }
        drop(sender);
        let mut next = || next_event(&mut events).now_or_never().unwrap();
        assert_eq!(next(), Some(json!({"event": "lagged", "missed": 2})));
        assert_eq!(next(), Some(json!({"event": "vm_deleted", "vm": "c"})));
        assert_eq!(next(), None);
    }
}
