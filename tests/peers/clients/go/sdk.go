package main

import (
	"context"
	"net/http"
	"strings"

	"github.com/modelcontextprotocol/go-sdk/mcp"
)

// The official SDK's client.
type sdk struct{ *mcp.ClientSession }

func connectSDK(ctx context.Context, url string, answer map[string]any) (session, error) {
	var options mcp.ClientOptions
	if answer != nil {
		options.ElicitationHandler = func(context.Context, *mcp.ElicitRequest) (*mcp.ElicitResult, error) {
			return &mcp.ElicitResult{Action: "accept", Content: answer}, nil
		}
	}
	web := &http.Client{Transport: bearer{}}
	var transport mcp.Transport = &mcp.StreamableClientTransport{Endpoint: url, HTTPClient: web}
	if run.Transport == "sse" {
		transport = &mcp.SSEClientTransport{Endpoint: url, HTTPClient: web}
	}
	client := mcp.NewClient(&mcp.Implementation{Name: "go-sdk", Version: "1.0"}, &options)
	connected, err := client.Connect(ctx, transport, nil)
	return sdk{connected}, err
}

func (client sdk) tools(ctx context.Context) (names []string, err error) {
	for tool, err := range client.Tools(ctx, nil) {
		if err != nil {
			return nil, err
		}
		names = append(names, tool.Name)
	}
	return names, nil
}

func (client sdk) call(ctx context.Context, tool string, arguments any) (string, error) {
	result, err := client.CallTool(ctx, &mcp.CallToolParams{Name: tool, Arguments: arguments})
	if err != nil {
		return "", err
	}
	var texts []string
	for _, block := range result.Content {
		texts = append(texts, block.(*mcp.TextContent).Text)
	}
	return strings.Join(texts, "\n"), nil
}
