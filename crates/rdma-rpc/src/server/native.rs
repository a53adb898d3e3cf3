//! One connection of our own protocol, from its handshake to its end.

use std::{future::pending, sync::Arc};

use rdma_transport::{Incoming, link::Link, session::Sessions};

use super::ServerHandle;
use crate::{
    Error, ErrorKind, RejectReason,
    admission::Budget,
    conn::{Connection, Lifetime, Party},
    erased::BoxService,
    proto::Options,
};

/// Gives no link if the peer has resumed a session, or has failed.
pub(super) async fn accept(
    incoming: Incoming,
    sessions: &Sessions,
    handle: &ServerHandle,
) -> Option<Link> {
    let peer = incoming.peer().address().clone();
    let accepted = sessions.accept(incoming).await;
    accepted
        .inspect_err(|error| handle.on_failure(&peer, error))
        .ok()?
}

pub(super) async fn serve_connection(
    incoming: Incoming,
    service: BoxService,
    options: Options,
    budget: Arc<Budget>,
    sessions: Sessions,
    handle: ServerHandle,
) {
    let open = Box::pin(async {
        let mut link = accept(incoming, &sessions, &handle).await?;
        let share = budget.share();
        let opened = Connection::open(&mut link, options, Party::Server(share)).await;
        let connection =
            opened.inspect_err(|error| handle.on_failure(link.peer().address(), error));
        Some((link, connection.ok()?))
    });
    let (link, connection) = tokio::select! {
        biased;
        () = handle.out_of_time() => return,
        opened = open => match opened {
            Some(opened) => opened,
            None => return,
        },
    };
    let registration = handle.registry.register(&connection);
    let lifetime = Lifetime::begin(connection.clone(), link, Some(service), registration);
    let shut_down = async {
        handle.draining().await;
        connection.drain();
        if let Some(session) = &connection.session {
            let kind = ErrorKind::Rejected(RejectReason::Draining);
            session.stop(Error::new(kind, "the server is shutting down"));
        }
        handle.out_of_time().await;
        let text = "the server shut down, and its time of grace is over";
        connection.terminate(Error::new(ErrorKind::Disconnected, text));
        pending().await
    };
    tokio::select! {
        biased;
        () = shut_down => {}
        () = lifetime.run() => {}
    }
}
